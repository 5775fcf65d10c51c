# The smallest preset, for tests and first tries. It needs no download.
model:
  width: 32
  hidden: 64
  heads: 2
  encoder_layers: 2
  decoder_layers: 2
  num_experts: 8
  dropout: 0.1
  dtype: float32  # so that it learns alike on every machine
  routing: {group_size: 128}
data:
  directions: [de-en, fr-en]
  train: cldr
  dev: cldr
  test: cldr
  vocab: {size: 640}
  row_length: 32
  batch_rows: 32
train:
  steps: 600
  optimizer: {learning_rate: 0.01, base_width: 32, warmup_steps: 60}
  log_every: 10
  checkpoint_every: 200
  eval_every: 200
