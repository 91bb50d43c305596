pretrained: Qwen/Qwen3-VL-4B-Instruct
architecture:
  _name_or_path: Qwen/Qwen3-VL-4B-Instruct
  model_type: qwen3_vl
  tie_word_embeddings: true
  text_config:
    vocab_size: 151936
    num_hidden_layers: 36
    hidden_size: 2560
    num_attention_heads: 32
    num_key_value_heads: 8
    head_dim: 128
    intermediate_size: 9728
    max_position_embeddings: 262144
    rope_parameters: {rope_type: default, rope_theta: 5000000.0, mrope_section: [24, 20, 20], mrope_interleaved: true}
  vision_config:
    depth: 24
    hidden_size: 1024
    intermediate_size: 4096
    out_hidden_size: 2560
    deepstack_visual_indexes: [5, 11, 17]
