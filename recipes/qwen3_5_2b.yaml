# Fine-tune Qwen3.5 2B.
# Needs 8 H100s, and your chats as data.train.
defaults:
  - /model: qwen3_5_2b
  - /freeze: none
  - /data: demo
  - _self_

sized_for: {nodes: 1, devices: 8}
data:
  seq_length: 8192
  max_pixels: 1048576  # 1,024 tokens for each image.
train:
  epochs: 1
  global_batch: 128
  cache_features: auto
  recompute: none
optim:
  lr: 2e-5
