pretrained: Qwen/Qwen3-VL-32B-Instruct
architecture:
  _name_or_path: Qwen/Qwen3-VL-32B-Instruct
  model_type: qwen3_vl
  tie_word_embeddings: false
  text_config:
    vocab_size: 151936
    num_hidden_layers: 64
    hidden_size: 5120
    num_attention_heads: 64
    num_key_value_heads: 8
    head_dim: 128
    intermediate_size: 25600
    max_position_embeddings: 262144
    rope_parameters: {rope_type: default, rope_theta: 5000000.0, mrope_section: [24, 20, 20], mrope_interleaved: true}
  vision_config:
    depth: 27
    hidden_size: 1152
    intermediate_size: 4304
    out_hidden_size: 5120
    deepstack_visual_indexes: [8, 16, 24]
