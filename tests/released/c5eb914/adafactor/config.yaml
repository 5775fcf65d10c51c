seed: 0
model:
  width: 8
  hidden: 20
  heads: 2
  head_size:
  encoder_layers: 0
  decoder_layers: 5
  num_experts: 4
  expert_hidden:
  shared_experts: 0
  moe_every: 2
  activation: relu
  dropout: 0.1
  dtype: float32
  remat: true
  fused_attention: false
  routing:
    top_k: 2
    group_size: 48
    capacity_factor: 1.0
    eval_capacity_factor:
    priority: position
    second_expert: random
    threshold: 0.5
    normalize: before_drop
    dispatch: auto
    output_masking: 0.0
    balance: loss
    bias_rate: 0.001
    balance_weight: 0.01
    z_weight: 0.001
sharding:
  layout: gshard
  rules: {}
  encoder: {}
  decoder: {}
  embeddings: {}
  pipeline_microbatches:
data:
  directions:
  - en
  train:
  - path: ../text/train.{lang}
    files: {}
    format:
    columns: []
    references: []
    directions: []
    weight: 1.0
    tag:
    split:
    data_dir:
  dev:
  - path: ../text/dev.{lang}
    files: {}
    format:
    columns: []
    references: []
    directions: []
    weight: 1.0
    tag:
    split:
    data_dir:
  test:
  - path: ../text/test.{lang}
    files: {}
    format:
    columns: []
    references: []
    directions: []
    weight: 1.0
    tag:
    split:
    data_dir:
  checksums: {}
  vocab:
    size: 380
    model:
    target_size:
    target_model:
    sample_sentences: 1000000
  temperature: 5.0
  row_length: 48
  batch_rows: 16
train:
  steps: 300
  microbatches: 2
  label_smoothing: 0.1
  optimizer:
    name: adafactor
    learning_rate: 0.03
    expert_rate: 1.0
    schedule: rsqrt
    warmup_steps: 60
    beta1: 0.9
    beta2: 0.98
    weight_decay: 0.0
    clip_norm: 1.0
  log_every: 100
  checkpoint_every: 200
  keep_checkpoints: 1
  eval_every: 300
  eval_sentences: 200
decode:
  beam_size: 4
  length_penalty: 0.8
  max_length:
  batch_size: 64
eval:
  tokenizers: {}
