# Fine-tune Gemma 4 26B-A4B, a mixture of 128 experts.
# Needs 32 H100s, and your chats as data.train.
defaults:
  - /model: gemma4_26b_a4b
  - /freeze: none
  - /data: demo
  - _self_

sized_for: {nodes: 4, devices: 8}
parallel:
  ep: 8
  etp: 1
data:
  seq_length: 8192
train:
  epochs: 1
  global_batch: 128
  recompute: full
  cache_features: auto
optim:
  lr: 2e-5
