# 100 languages into English. Give data.train, data.dev and data.test: see docs/data.md.
# The model is narrow on purpose, so that its size limits it and not only its training time.
model:
  width: 64
  hidden: 128
  heads: 4
  encoder_layers: 2
  decoder_layers: 2
  num_experts: 32
  expert_hidden: 64
  moe_every: 1
  dropout: 0
  dtype: auto
  routing: {group_size: 2048, capacity_factor: 1.25, second_expert: all}
data:
  directions: [xx-en]
  vocab: {size: 24000, target_size: 2000, sample_sentences: 400000}
  temperature: 2
  row_length: 32
  batch_rows: 64
train:
  steps: 8000
  optimizer:
    name: muon
    learning_rate: 0.02
    schedule: linear
    warmup_steps: 100
    weight_decay: 0.05
    expert_iterations: 2
  log_every: 100
  checkpoint_every: 1000
  eval_every: 2000
  eval_sentences: 40
decode: {length_penalty: 1.0}
