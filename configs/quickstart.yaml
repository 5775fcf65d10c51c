# 50 languages into English, on phrases composed from CLDR data. A minute or two on a laptop.
model:
  width: 64
  hidden: 128
  heads: 4
  encoder_layers: 2
  decoder_layers: 2
  num_experts: 8
  dropout: 0
  routing: {group_size: 256, capacity_factor: 1.25}
data:
  directions: [xx-en]
  train: cldr
  dev: cldr
  test: cldr
  vocab: {size: 5000, target_size: 500}
  row_length: 32
  batch_rows: 32
train:
  steps: 700
  optimizer: {name: muon, learning_rate: 0.015, base_width: 64, schedule: linear, warmup_steps: 50}
  log_every: 100
  checkpoint_every: 350
  eval_every: 350
  eval_sentences: 8
