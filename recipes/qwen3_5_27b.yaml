# Fine-tune Qwen3.5 27B, or with model.pretrained=Qwen/Qwen3.6-27B its successor.
# Needs 32 H100s, and your chats as data.train.
defaults:
  - /model: qwen3_5_27b
  - /freeze: none
  - /data: demo
  - _self_

sized_for: {nodes: 4, devices: 8}
parallel:
  tp: 4
  pp: 2
data:
  seq_length: 8192
  max_pixels: 1048576  # 1,024 tokens for each image.
train:
  epochs: 1
  global_batch: 128
  cache_features: auto
  recompute: selective
optim:
  lr: 2e-5
