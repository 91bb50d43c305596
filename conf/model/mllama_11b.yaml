pretrained: meta-llama/Llama-3.2-11B-Vision-Instruct
architecture:
  _name_or_path: meta-llama/Llama-3.2-11B-Vision-Instruct
  model_type: mllama
  text_config:
    vocab_size: 128256
    num_hidden_layers: 40
    hidden_size: 4096
    num_attention_heads: 32
    num_key_value_heads: 8
    intermediate_size: 14336
    cross_attention_layers: [3, 8, 13, 18, 23, 28, 33, 38]
    rope_parameters:
      rope_type: llama3
      rope_theta: 500000.0
      factor: 8.0
      low_freq_factor: 1.0
      high_freq_factor: 4.0
      original_max_position_embeddings: 8192
  vision_config:
    hidden_size: 1280
    image_size: 560
