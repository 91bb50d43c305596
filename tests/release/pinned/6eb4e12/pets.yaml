defaults:
  - qwen3_vl_8b
  - freeze: vision
train:
  epochs: 2
