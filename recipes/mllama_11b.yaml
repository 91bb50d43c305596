# Fine-tune Llama 3.2 Vision 11B.
# Needs 8 H100s, access to the weights, and your chats as data.train.
defaults:
  - /model: mllama_11b
  - /freeze: none
  - /data: demo
  - _self_

sized_for: {nodes: 1, devices: 8}
parallel:
  tp: 2
data:
  seq_length: 8192
  pack: false  # An image is one token in a row but 6,432 in the tower, so a row of short samples would be huge.
train:
  epochs: 1
  global_batch: 128
  recompute: selective
optim:
  lr: 2e-5
