# Teach a very small SigLIP with Qwen3 to read handwritten digits, from scratch.
# Needs this folder installed as a package, a laptop CPU, and no download.
defaults:
  - /freeze: none
  - /data: demo
  - _self_

name: siglip_qwen3
model:
  architecture:
    model_type: siglip_qwen3
    image_token_id: 261  # In the built-in byte-level tokenizer.
    text_config:
      vocab_size: 288
      num_hidden_layers: 2
      hidden_size: 64
      num_attention_heads: 4
      num_key_value_heads: 2
      head_dim: 16
      intermediate_size: 192
      initializer_range: 0.06
    vision_config:
      num_hidden_layers: 2
      hidden_size: 64
      num_attention_heads: 4
      intermediate_size: 192
      image_size: 32
      patch_size: 8
      initializer_range: 0.06
data:
  seq_length: 512
  max_pixels: 1024  # One tile.
train:
  steps: 400
  global_batch: 4
optim:
  lr: 2e-3
