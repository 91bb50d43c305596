pretrained: HuggingFaceTB/SmolVLM-256M-Instruct
architecture:
  _name_or_path: HuggingFaceTB/SmolVLM-256M-Instruct
  model_type: idefics3
  scale_factor: 4
  image_token_id: 49190
  text_config:
    model_type: llama
    vocab_size: 49280
    num_hidden_layers: 30
    hidden_size: 576
    num_attention_heads: 9
    num_key_value_heads: 3
    head_dim: 64
    intermediate_size: 1536
    rms_norm_eps: 1.0e-05
    max_position_embeddings: 8192
    rope_theta: 100000.0
  vision_config:
    num_hidden_layers: 12
    hidden_size: 768
    num_attention_heads: 12
    intermediate_size: 3072
    image_size: 512
    patch_size: 16
