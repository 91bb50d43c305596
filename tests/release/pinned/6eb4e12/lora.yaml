model:
  pretrained: base
peft:
  method: lora
  rank: 2
data:
  train: chats/chats.jsonl
  val: chats/chats.jsonl
  seq_length: 256
train:
  steps: 6
  global_batch: 2
  val_every: 2
optim:
  lr: 0.01
  warmup: 2
eval:
  samples: 1
  sample_tokens: 2
launcher:
  accelerator: cpu
