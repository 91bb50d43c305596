# Pretrain a Llama 4 Omni of 8B parameters from scratch.
# Needs 8 H100s, a real tokenizer as model.processor, and your chats as data.train.
defaults:
  - /model: llama4_omni_8b
  - /freeze: none
  - /data: demo
  - _self_

sized_for: {nodes: 1, devices: 8}
data:
  seq_length: 8192
train:
  epochs: 1
  global_batch: 512
  recompute: full
optim:
  lr: 3e-4
