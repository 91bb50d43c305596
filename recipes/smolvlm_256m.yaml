# Fine-tune SmolVLM 256M, with its tower frozen.
# Needs one GPU or a laptop CPU, and your chats as data.train.
defaults:
  - /model: smolvlm_256m
  - /freeze: vision
  - /data: demo
  - _self_

data:
  seq_length: 1024
  max_sample_length: 8192
  max_pixels: 1048576  # Up to 2 x 2 tiles and one of the whole, which make 320 tokens for each image.
train:
  epochs: 1
  global_batch: 8
  cache_features: auto
optim:
  lr: 1e-4
