# Stage 1 of 2: teach a fresh projector to join SigLIP 2 to Qwen3 4B Instruct, or any tower to any decoder.
# Needs 8 H100s, and captions as data.train. Then run llava_tune.
defaults:
  - /model: llava_qwen3_4b
  - /freeze: projector_only
  - /data: demo
  - _self_

model:
  language_from: Qwen/Qwen3-4B-Instruct-2507
  vision_from: google/siglip2-so400m-patch14-384
  architecture:
    _parts:  # Whose shapes the preset has, so that planning needs no download.
      language: Qwen/Qwen3-4B-Instruct-2507
      vision: google/siglip2-so400m-patch14-384
sized_for: {nodes: 1, devices: 8}
data:
  seq_length: 4096
train:
  epochs: 1
  global_batch: 64
  cache_features: auto
optim:
  lr: 1e-3
  weight_decay: 0.0
