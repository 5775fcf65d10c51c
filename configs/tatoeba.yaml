model:
  width: 64
  hidden: 128
  heads: 4
  encoder_layers: 2
  decoder_layers: 2
  num_experts: 32
  moe_every: 1
  expert_hidden: 64
  dropout: 0
  routing: {group_size: 4096, capacity_factor: 1.25, second_expert: all}
data:
  directions: [xx-en]
  vocab: {size: 16000, target_size: 2000, sample_sentences: 400000}
  temperature: 2
  row_length: 32
  batch_rows: 128
train:
  steps: 1200
  optimizer: {name: muon, learning_rate: 0.01, schedule: linear, warmup_steps: 60, weight_decay: 0.05}
  log_every: 100
  checkpoint_every: 1000
  eval_every: 1200
  eval_sentences: 40
decode: {length_penalty: 1.0}
