# Scout's tower on a decoder of Llama 3.1 8B's shape, whose vocabulary has grown by the image tokens.
defaults:
  - llama4_scout

pretrained: null
architecture:
  _name_or_path: null
  text_config:
    vocab_size: 128320
    num_hidden_layers: 32
    hidden_size: 4096
    num_attention_heads: 32
    intermediate_size_mlp: 14336
    moe_layers: []
    no_rope_layer_interval: 33  # Past the last layer, so that all use rotary.
    attention_chunk_size: null
    use_qk_norm: false
    attn_temperature_tuning: false
    rope_parameters: {factor: 8.0, high_freq_factor: 4.0}
