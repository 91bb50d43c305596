# Fine-tune Llama 4 Scout, a mixture of 16 experts.
# Needs 256 H100s, access to the weights, and your chats as data.train.
defaults:
  - /model: llama4_scout
  - /freeze: none
  - /data: demo
  - _self_

sized_for: {nodes: 32, devices: 8}
parallel:
  tp: 4
  ep: 16
  etp: 4
data:
  seq_length: 8192
train:
  epochs: 1
  global_batch: 128
  recompute: selective
optim:
  lr: 2e-5
