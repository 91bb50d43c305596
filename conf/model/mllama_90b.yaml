defaults:
  - mllama_11b

pretrained: meta-llama/Llama-3.2-90B-Vision-Instruct
architecture:
  _name_or_path: meta-llama/Llama-3.2-90B-Vision-Instruct
  text_config:
    num_hidden_layers: 100
    hidden_size: 8192
    num_attention_heads: 64
    intermediate_size: 28672
    cross_attention_layers: [3, 8, 13, 18, 23, 28, 33, 38, 43, 48, 53, 58, 63, 68, 73, 78, 83, 88, 93, 98]
