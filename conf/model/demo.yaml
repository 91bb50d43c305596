# A very small Qwen3-VL, for 32 x 32 images and the built-in byte-level tokenizer.
architecture:
  model_type: qwen3_vl
  text_config:
    vocab_size: 288
    num_hidden_layers: 2
    hidden_size: 64
    num_attention_heads: 4
    num_key_value_heads: 2
    head_dim: 16
    intermediate_size: 192
    initializer_range: 0.06
    rope_parameters: {rope_type: default, rope_theta: 1000.0, mrope_section: [4, 2, 2]}
  vision_config:
    depth: 2
    hidden_size: 64
    num_heads: 4
    intermediate_size: 192
    patch_size: 8
    temporal_patch_size: 1
    num_position_embeddings: 16
    out_hidden_size: 64
    deepstack_visual_indexes: [0]
    initializer_range: 0.06
