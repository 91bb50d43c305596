name: lora
resolved_format: 1
scale: full
profile: false
sized_for:
  nodes: 1
  devices: 1
model:
  pretrained: /tmp/vlmkit-release/files/base
  language_from: null
  vision_from: null
  projector_from: null
  processor: null
  architecture:
    architectures:
    - MllamaForConditionalGeneration
    dtype: float32
    image_token_index: 262
    model_type: mllama
    text_config:
      bos_token_id: 256
      cross_attention_layers:
      - 1
      eos_token_id: 260
      hidden_size: 16
      initializer_range: 0.2
      intermediate_size: 24
      num_attention_heads: 2
      num_hidden_layers: 2
      num_key_value_heads: 1
      pad_token_id: 257
      tie_word_embeddings: false
      vocab_size: 288
    tie_word_embeddings: false
    vision_config:
      attention_heads: 2
      hidden_size: 8
      image_size: 14
      initializer_range: 0.2
      intermediate_layers_indices:
      - 0
      intermediate_size: 32
      num_global_layers: 1
      num_hidden_layers: 1
      patch_size: 7
      vision_output_dim: 16
    _name_or_path: /tmp/vlmkit-release/files/base
  overrides: null
  backend: torch
  router_loss: null
  capacity_factor: null
  pad_to_capacity: false
parallel:
  auto: false
  tp: 1
  sp: true
  pp: 1
  vpp: 1
  pp_layers: null
  cp: 1
  ep: 1
  etp: null
  encoder_pp: 0
  encoder_tp: null
  overlap: true
freeze:
  language: false
  vision: false
  projector: false
  patterns: []
  except_patterns: []
peft:
  method: lora
  rank: 2
  alpha: 32.0
  dropout: 0.0
  targets:
  - all-linear
  modules_to_save: []
data:
  train: /tmp/vlmkit-release/files/chats/chats.jsonl
  blend: {}
  val: /tmp/vlmkit-release/files/chats/chats.jsonl
  val_fraction: 0.0
  media_root: null
  question_key: null
  answer_key: null
  caption_prompt: Describe this image.
  pixel_boxes: false
  seq_length: 256
  max_sample_length: null
  pack: true
  shuffle: true
  workers: 0
  min_pixels: null
  max_pixels: null
  max_image_tokens: null
  video_fps: null
  video_max_frames: null
  on_error: fail
  max_skipped: 0.25
train:
  steps: 6
  epochs: null
  global_batch: 2
  micro_batch: 1
  precision: fp32
  recompute: none
  seed: 1234
  val_every: 2
  max_skipped_updates: 3
  stall_seconds: 1800
optim:
  lr: 0.01
  min_lr: null
  vision_lr: null
  projector_lr: null
  warmup: 2.0
  schedule: cosine
  weight_decay: 0.1
  clip: 1.0
  beta1: 0.9
  beta2: 0.95
  eps: 1.0e-08
checkpoint:
  every: 500
  keep: 2
  keep_best: false
  async_save: true
eval:
  generate: false
  samples: 1
  sample_tokens: 2
loggers: {}
plan:
  gpu: null
  row_tokens: null
  sample_tokens: null
  image_share: null
  supervised_share: 0.25
launcher:
  kind: local
  nodes: 1
  devices: 1
  accelerator: cpu
  check_fit: true
  env: {}
  master_port: null
  node_rank: null
  master_addr: null
  account: null
  partition: null
  qos: null
  time: null
  gpu_type: null
  request_gpus: true
  cpus_per_task: null
  sbatch: {}
  srun: []
  setup: []
  python: null
  container: null
  mounts: []
  job_dir: null
  warn_seconds: null
  retries: 1
  wait: false
  ssh_host: null
  ssh_options: []
  ssh_dir: '~'
  ssh_python: python3
run:
  dir: /tmp/vlmkit-release/files/runs/lora
