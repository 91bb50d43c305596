# For Qwen3-VL: freeze the tower but for its position table. The merger and the DeepStack mergers train as well.
# The table's gradient passes back through the whole tower, so this costs more than freeze=vision.
vision: true
except_patterns: [model.visual.pos_embed]
