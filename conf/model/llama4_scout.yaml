pretrained: meta-llama/Llama-4-Scout-17B-16E-Instruct
architecture:
  _name_or_path: meta-llama/Llama-4-Scout-17B-16E-Instruct
  model_type: llama4
  text_config:
    vocab_size: 202048
    num_hidden_layers: 48
    hidden_size: 5120
    num_attention_heads: 40
    num_key_value_heads: 8
    head_dim: 128
    intermediate_size: 8192  # Each expert's.
    intermediate_size_mlp: 16384
    num_local_experts: 16
    interleave_moe_layer_step: 1
    use_qk_norm: true
    rope_parameters:
      rope_type: llama3
      rope_theta: 500000.0
      factor: 16.0
      low_freq_factor: 1.0
      high_freq_factor: 1.0
      original_max_position_embeddings: 8192
  vision_config:
    num_hidden_layers: 34
    hidden_size: 1408
    num_attention_heads: 16
    intermediate_size: 5632
    image_size: 336
    patch_size: 14
    vision_output_dim: 4096
