# For Llama 3.2 Vision: train the projector, and the attention and gates of the cross-attention layers.
language: true
vision: true
except_patterns: ["*.cross_attn*"]
