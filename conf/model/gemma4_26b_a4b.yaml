pretrained: google/gemma-4-26B-A4B-it
architecture:
  _name_or_path: google/gemma-4-26B-A4B-it
  model_type: gemma4
  text_config:
    num_hidden_layers: 30
    hidden_size: 2816
    num_attention_heads: 16
    num_key_value_heads: 8
    num_global_key_value_heads: 2
    attention_k_eq_v: true
    intermediate_size: 2112
    enable_moe_block: true
    num_experts: 128
    top_k_experts: 8
    moe_intermediate_size: 704
    sliding_window: 1024
    use_bidirectional_attention: vision
    hidden_size_per_layer_input: 0
    final_logit_softcapping: 30.0
    max_position_embeddings: 262144
  vision_config:
    num_hidden_layers: 27
    hidden_size: 1152
    num_attention_heads: 16
    num_key_value_heads: 16
    head_dim: 72
    intermediate_size: 4304
    standardize: true
