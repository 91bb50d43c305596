# Stage 2 of 2: tune the language model and the projector of llava_align's run.
# Needs 8 H100s, that run, and your chats as data.train.
defaults:
  - /model: llava_qwen3_4b
  - /freeze: vision
  - /data: demo
  - _self_

model:
  pretrained: runs/llava_align
  architecture:
    _name_or_path: runs/llava_align  # Until that has run, plan with the preset's shape.
sized_for: {nodes: 1, devices: 8}
data:
  seq_length: 8192
train:
  epochs: 1
  global_batch: 64
  recompute: selective
  cache_features: auto
optim:
  lr: 2e-5
