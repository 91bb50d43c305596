# Scout's architecture, vocabulary and tower around a smaller decoder. No weights are published for it.
defaults:
  - llama4_scout

pretrained: null
architecture:
  _name_or_path: null
  text_config:
    num_hidden_layers: 24
    hidden_size: 2048
    num_attention_heads: 16
    intermediate_size: 2304
