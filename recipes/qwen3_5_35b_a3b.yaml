# Fine-tune Qwen3.5 35B-A3B, a mixture of 256 experts.
# Needs 32 H100s, and your chats as data.train.
defaults:
  - /model: qwen3_5_35b_a3b
  - /freeze: none
  - /data: demo
  - _self_

sized_for: {nodes: 4, devices: 8}
parallel:
  ep: 8
  etp: 1
data:
  seq_length: 8192
  max_pixels: 1048576  # 1,024 tokens for each image.
train:
  epochs: 1
  global_batch: 128
  cache_features: auto
  recompute: full
optim:
  lr: 2e-5
