pretrained: google/gemma-4-31B-it
architecture:
  _name_or_path: google/gemma-4-31B-it
  model_type: gemma4
  text_config:
    num_hidden_layers: 60
    hidden_size: 5376
    num_attention_heads: 32
    num_key_value_heads: 16
    num_global_key_value_heads: 4
    attention_k_eq_v: true
    intermediate_size: 21504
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
