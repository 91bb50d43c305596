# SigLIP 2 So400m at 384 px, less its last layer, on a decoder of Qwen3 4B's shape.
architecture:
  model_type: llava
  tie_word_embeddings: true
  image_token_index: 151669  # The first that Qwen3's tokenizer leaves free.
  vision_feature_layer: -1
  vision_feature_select_strategy: full
  text_config:
    model_type: qwen3
    vocab_size: 151936
    num_hidden_layers: 36
    hidden_size: 2560
    num_attention_heads: 32
    num_key_value_heads: 8
    head_dim: 128
    intermediate_size: 9728
    max_position_embeddings: 262144
    rope_parameters: {rope_type: default, rope_theta: 5000000.0}
  vision_config:
    model_type: siglip_vision_model
    vision_use_head: false
    num_hidden_layers: 26
    hidden_size: 1152
    num_attention_heads: 16
    intermediate_size: 4304
    image_size: 384
    patch_size: 14
