# Fine-tune Gemma 4 E2B.
# Needs 8 H100s, and your chats as data.train.
defaults:
  - /model: gemma4_e2b
  - /freeze: none
  - /data: demo
  - _self_

sized_for: {nodes: 1, devices: 8}
data:
  seq_length: 8192
train:
  epochs: 1
  global_batch: 128
  recompute: full
  cache_features: auto
optim:
  lr: 2e-5
