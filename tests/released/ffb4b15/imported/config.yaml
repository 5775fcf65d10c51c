seed: 0
model:
  architecture: t5
  width: 8
  hidden: 12
  heads: 2
  head_size: 4
  encoder_layers: 1
  decoder_layers: 1
  num_experts: 1
  expert_hidden:
  shared_experts: 0
  moe_every: 2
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
    group_size: 1024
    capacity_factor: 2.0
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
  - en-de
  train: []
  dev: []
  test: []
  checksums: {}
  vocab:
    size: 190
    algorithm: bpe
    model:
    target_size:
    target_model:
    sample_sentences: 1000000
  temperature: 5.0
  row_length: 48
  batch_rows: 8
train:
  steps: 100000
  microbatches: 1
  objective: cross_entropy
  objective_options: {}
  label_smoothing: 0.1
  optimizer:
    name: adamw
    learning_rate: 0.0001
    expert_rate: 1.0
    schedule: rsqrt
    warmup_steps: 1000
    beta1: 0.9
    beta2: 0.98
    expert_iterations: 5
    weight_decay: 0.0
    clip_norm: 1.0
  deterministic: false
  log_every: 100
  checkpoint_every: 1000
  keep_checkpoints: 3
  eval_every: 1000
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
