pretrained: google/gemma-4-E2B-it
architecture:
  _name_or_path: google/gemma-4-E2B-it
  model_type: gemma4
  text_config:
    num_hidden_layers: 35
    hidden_size: 1536
    num_attention_heads: 8
    num_key_value_heads: 1
    intermediate_size: 6144
    sliding_window: 512
    num_kv_shared_layers: 20
    use_double_wide_mlp: true
    hidden_size_per_layer_input: 256
    vocab_size_per_layer_input: 262144
    final_logit_softcapping: 30.0
    max_position_embeddings: 131072
    layer_types: [
      sliding_attention, sliding_attention, sliding_attention, sliding_attention, full_attention,
      sliding_attention, sliding_attention, sliding_attention, sliding_attention, full_attention,
      sliding_attention, sliding_attention, sliding_attention, sliding_attention, full_attention,
      sliding_attention, sliding_attention, sliding_attention, sliding_attention, full_attention,
      sliding_attention, sliding_attention, sliding_attention, sliding_attention, full_attention,
      sliding_attention, sliding_attention, sliding_attention, sliding_attention, full_attention,
      sliding_attention, sliding_attention, sliding_attention, sliding_attention, full_attention
    ]
  vision_config:
    use_clipped_linears: true
  audio_config:
    num_hidden_layers: 12
