# 100 languages into English. Give data.train, data.dev and data.test: see docs/data.md.
# The model is narrow on purpose, to show what experts add to one that is small for its corpus.
model:
  width: 32
  hidden: 128
  heads: 2
  encoder_layers: 2
  decoder_layers: 2
  num_experts: 64
  expert_hidden: 64
  moe_every: 1
  dropout: 0
  routing: {group_size: 2048, capacity_factor: null, second_expert: all, balance_weight: 0.03}
data:
  directions: [xx-en]
  vocab: {size: 64000, target_size: 2000, sample_sentences: 400000}
  temperature: 2
  row_length: 32
  batch_rows: 64
train:
  steps: 20000
  optimizer:
    name: muon
    learning_rate: 0.01
    base_width: 32
    schedule: linear
    warmup_steps: 100
    weight_decay: 0.1
    expert_iterations: 2
    expert_every: 4
  log_every: 100
  checkpoint_every: 2000
  eval_every: 4000
  eval_sentences: 40
decode: {length_penalty: 1.0}
