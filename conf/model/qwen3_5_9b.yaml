pretrained: Qwen/Qwen3.5-9B
architecture:
  _name_or_path: Qwen/Qwen3.5-9B
  model_type: qwen3_5
  tie_word_embeddings: false
  text_config:
    vocab_size: 248320
    num_hidden_layers: 32
    full_attention_interval: 4
    hidden_size: 4096
    num_attention_heads: 16
    num_key_value_heads: 4
    head_dim: 256
    linear_num_key_heads: 16
    linear_num_value_heads: 32
    intermediate_size: 12288
    max_position_embeddings: 262144
    rope_parameters:
      rope_type: default
      rope_theta: 10000000.0
      partial_rotary_factor: 0.25
      mrope_section: [11, 11, 10]
      mrope_interleaved: true
  vision_config:
    depth: 27
    hidden_size: 1152
    intermediate_size: 4304
    out_hidden_size: 4096
