# Fine-tune Gemma 4 31B.
# Needs 32 H100s, and your chats as data.train.
defaults:
  - /model: gemma4_31b
  - /freeze: none
  - /data: demo
  - _self_

sized_for: {nodes: 4, devices: 8}
parallel:
  tp: 4
  pp: 2
data:
  seq_length: 8192
train:
  epochs: 1
  global_batch: 128
  recompute: full
  cache_features: auto
optim:
  lr: 2e-5
