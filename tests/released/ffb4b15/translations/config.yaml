seed: 0
model:
  architecture: gshard
  width: 8
  hidden: 20
  heads: 2
  head_size:
  encoder_layers: 1
  decoder_layers: 1
  num_experts: 1
  expert_hidden: 40
  shared_experts: 0
  moe_every: 1
  experts_in: both
  activation: relu
  tie_output: true
  scale_embeddings: true
  position_buckets: 32
  position_distance: 128
  dropout: 0.1
  attention_dropout: 0.0
  dtype: float32
  remat: false
  fused_attention: false
  routing:
    router: top_k
    options: {}
    by: token
    encoder_by:
    decoder_by:
    languages: []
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
  - de-en
  train:
  - name:
    path:
    files:
      de: /stored/translations/teacher_translations/cdb35a7d5e706b31/source
      en: /stored/translations/teacher_translations/cdb35a7d5e706b31/target
    format:
    options: {}
    encoding:
    columns: []
    bad_rows: error
    references: []
    directions:
    - de-en
    weight: 1.0
    tag:
    split:
    data_dir:
  dev:
  - name:
    path: /stored/text/dev.{lang}
    files: {}
    format:
    options: {}
    encoding:
    columns: []
    bad_rows: error
    references: []
    directions: []
    weight: 1.0
    tag:
    split:
    data_dir:
  test:
  - name:
    path: /stored/text/test.{lang}
    files: {}
    format:
    options: {}
    encoding:
    columns: []
    bad_rows: error
    references: []
    directions: []
    weight: 1.0
    tag:
    split:
    data_dir:
  checksums: {}
  vocab:
    size: 340
    algorithm: bpe
    model:
    target_size:
    target_model:
    sample_sentences: 1000000
  temperature: 5.0
  row_length: 48
  batch_rows: 16
train:
  steps: 200
  microbatches: 1
  objective: cross_entropy
  objective_options: {}
  label_smoothing: 0.1
  optimizer:
    name: adamw
    learning_rate: 0.01
    expert_rate: 1.0
    schedule: rsqrt
    warmup_steps: 60
    beta1: 0.9
    beta2: 0.98
    expert_iterations: 5
    weight_decay: 0.0
    clip_norm: 1.0
  deterministic: false
  log_every: 100
  checkpoint_every: 200
  keep_checkpoints: 1
  eval_every: 200
  eval_sentences: 200
  patience:
  freeze: []
decode:
  beam_size: 4
  length_penalty: 0.8
  max_length:
  batch_size: 64
  precision: float32
  no_repeat_ngram: 0
  repetition_penalty: 1.0
  temperature:
  top_k:
  seed: 0
  split_sentences: false
  keep_symbols: false
eval:
  tokenizers: {}
