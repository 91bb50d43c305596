# Stage 1 of 2: teach a fresh projector to join Scout's tower to Llama 3.1 8B Instruct.
# Needs 8 H100s, access to both on the hub, and captions as data.train. Then run llama4_omni_tune.
defaults:
  - /model: llama4_omni_llama
  - /freeze: projector_only
  - /data: demo
  - _self_

model:
  language_from: meta-llama/Llama-3.1-8B-Instruct
  vision_from: meta-llama/Llama-4-Scout-17B-16E-Instruct
  architecture:
    _parts:  # Whose shapes the preset has, so that planning needs no download.
      language: meta-llama/Llama-3.1-8B-Instruct
      vision: meta-llama/Llama-4-Scout-17B-16E-Instruct
sized_for: {nodes: 1, devices: 8}
data:
  seq_length: 4096
train:
  epochs: 1
  global_batch: 64
optim:
  lr: 1e-3
  weight_decay: 0.0
