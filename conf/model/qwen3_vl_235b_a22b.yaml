pretrained: Qwen/Qwen3-VL-235B-A22B-Instruct
architecture:
  _name_or_path: Qwen/Qwen3-VL-235B-A22B-Instruct
  model_type: qwen3_vl_moe
  tie_word_embeddings: false
  text_config:
    vocab_size: 151936
    num_hidden_layers: 94
    hidden_size: 4096
    num_attention_heads: 64
    num_key_value_heads: 4
    head_dim: 128
    intermediate_size: 12288
    num_experts: 128
    num_experts_per_tok: 8
    moe_intermediate_size: 1536
    max_position_embeddings: 262144
    rope_parameters: {rope_type: default, rope_theta: 5000000.0, mrope_section: [24, 20, 20], mrope_interleaved: true}
  vision_config:
    depth: 27
    hidden_size: 1152
    intermediate_size: 4304
    out_hidden_size: 4096
    deepstack_visual_indexes: [8, 16, 24]
