model:
  architecture:
    model_type: llama4
    text_config:
      vocab_size: 288
      hidden_size: 16
      num_attention_heads: 2
      num_key_value_heads: 1
      num_hidden_layers: 2
      intermediate_size: 24
      initializer_range: 0.2
      head_dim: 8
      intermediate_size_mlp: 32
      num_local_experts: 4
      moe_layers:
      - 1
    vision_config:
      hidden_size: 8
      intermediate_size: 32
      initializer_range: 0.2
      num_hidden_layers: 1
      num_attention_heads: 2
      image_size: 28
      patch_size: 7
      vision_output_dim: 16
      projector_input_dim: 16
      projector_output_dim: 16
parallel:
  ep: 2
data:
  train: chats/chats.jsonl
  val: chats/chats.jsonl
  seq_length: 256
train:
  steps: 6
  global_batch: 2
  val_every: 2
optim:
  lr: 0.01
  warmup: 2
eval:
  samples: 1
  sample_tokens: 2
launcher:
  accelerator: cpu
