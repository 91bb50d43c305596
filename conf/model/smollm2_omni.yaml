# SmolLM2 135M Instruct with a small fresh tower, which makes one token of one 28 x 28 tile.
language_from: HuggingFaceTB/SmolLM2-135M-Instruct
architecture:
  _parts: {language: HuggingFaceTB/SmolLM2-135M-Instruct}  # Whose shape follows, so that planning needs no download.
  model_type: llama4
  text_config:
    vocab_size: 49176
    num_hidden_layers: 30
    hidden_size: 576
    num_attention_heads: 9
    num_key_value_heads: 3
    head_dim: 64
    intermediate_size_mlp: 1536
    tie_word_embeddings: true
    initializer_range: 0.041666666666666664
    moe_layers: []
    no_rope_layer_interval: 31  # Past the last layer, so that all use rotary.
    attention_chunk_size: null
    use_qk_norm: false
    attn_temperature_tuning: false
    rope_parameters: {rope_type: default, rope_theta: 100000.0}
  vision_config:
    num_hidden_layers: 1
    hidden_size: 128
    num_attention_heads: 4
    intermediate_size: 512
    image_size: 28
    patch_size: 14
    projector_input_dim: 512
    projector_output_dim: 512
    vision_output_dim: 512
    initializer_range: 0.05
