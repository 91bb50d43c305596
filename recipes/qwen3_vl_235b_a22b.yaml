# Fine-tune Qwen3-VL 235B-A22B, a mixture of 128 experts.
# Needs 256 H100s, and your chats as data.train.
defaults:
  - /model: qwen3_vl_235b_a22b
  - /freeze: none
  - /data: demo
  - _self_

sized_for: {nodes: 32, devices: 8}
parallel:
  tp: 4
  pp: 4
  ep: 16
  etp: 1
data:
  seq_length: 8192
  max_pixels: 1048576  # 1,024 tokens for each image.
train:
  epochs: 1
  global_batch: 128
  recompute: full
optim:
  lr: 2e-5
