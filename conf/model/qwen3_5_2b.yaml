pretrained: Qwen/Qwen3.5-2B
architecture:
  _name_or_path: Qwen/Qwen3.5-2B
  model_type: qwen3_5
  tie_word_embeddings: true
  text_config:
    vocab_size: 248320
    num_hidden_layers: 24
    full_attention_interval: 4
    hidden_size: 2048
    num_attention_heads: 8
    num_key_value_heads: 2
    head_dim: 256
    linear_num_key_heads: 16
    linear_num_value_heads: 16
    intermediate_size: 6144
    max_position_embeddings: 262144
    rope_parameters:
      rope_type: default
      rope_theta: 10000000.0
      partial_rotary_factor: 0.25
      mrope_section: [11, 11, 10]
      mrope_interleaved: true
  vision_config:
    depth: 24
    hidden_size: 1024
    intermediate_size: 4096
    out_hidden_size: 2048
