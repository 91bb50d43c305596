# Teach a very small Qwen3-VL to read handwritten digits, from scratch.
# Needs a minute or two on a laptop CPU, and no download.
defaults:
  - /model: demo
  - /freeze: none
  - /data: demo
  - _self_

data:
  seq_length: 512
train:
  steps: 400
  global_batch: 4
  micro_batch: 4
  val_every: 100
optim:
  lr: 2e-3
  min_lr: 0.0
  warmup: 30
eval:
  generate: true
launcher:
  devices: 1
