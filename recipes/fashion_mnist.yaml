# Give SmolLM2 135M a small fresh tower, and teach it to name clothes.
# Needs a laptop CPU, a download of 270 MB, and the chats of examples/fashion_mnist.py as data.train (docs/models.md).
defaults:
  - /model: smollm2_omni
  - /peft: lora
  - /data: demo
  - _self_

peft:
  rank: 8
  alpha: 16
  targets: [q_proj, k_proj, v_proj, o_proj]
  modules_to_save: [vision_model, multi_modal_projector]
data:
  seq_length: 64
  pack: false
  max_pixels: 784
train:
  epochs: 1
  global_batch: 8
  micro_batch: 8
optim:
  lr: 2e-3
  vision_lr: 3e-4
  projector_lr: 2e-4
  schedule: linear
  min_lr: 0.0
  warmup: 10
launcher:
  devices: 1
