model:
  architecture:
    model_type: qwen3_vl
    text_config:
      vocab_size: 288
      hidden_size: 16
      num_attention_heads: 2
      num_key_value_heads: 1
      num_hidden_layers: 2
      intermediate_size: 24
      initializer_range: 0.2
      head_dim: 8
      rope_parameters:
        rope_type: default
        rope_theta: 1000.0
        mrope_section:
        - 2
        - 1
        - 1
    vision_config:
      hidden_size: 8
      intermediate_size: 32
      initializer_range: 0.2
      depth: 1
      num_heads: 2
      patch_size: 8
      temporal_patch_size: 1
      num_position_embeddings: 16
      out_hidden_size: 16
      deepstack_visual_indexes:
      - 0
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
