# Stage 2 of 2: tune the language model and the projector of llama4_omni_align's run.
# Needs 8 H100s, that run, and your chats as data.train.
defaults:
  - /model: llama4_omni_llama
  - /freeze: vision
  - /data: demo
  - _self_

model:
  pretrained: runs/llama4_omni_align
  architecture:
    _name_or_path: runs/llama4_omni_align  # Until that has run, plan with the preset's shape.
sized_for: {nodes: 1, devices: 8}
parallel:
  tp: 2
data:
  seq_length: 8192
train:
  epochs: 1
  global_batch: 128
  recompute: selective
optim:
  lr: 2e-5
