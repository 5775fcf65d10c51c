# 32 languages into English, for 25 minutes on 2 cores. Give data.train, data.dev and data.test:
# see docs/data.md.
model:
  architecture: llama
  activation: swiglu
  width: 128
  hidden: 384
  heads: 4
  encoder_layers: 4
  decoder_layers: 2
  num_experts: 32
  expert_hidden: 96
  moe_every: 1
  tie_output: false
  dropout: 0
  routing: {capacity_factor: null, second_expert: all, group_size: 4096}
data:
  directions: [xx-en]
  vocab: {size: 32000, target_size: 4000, sample_sentences: 400000}
  temperature: 10
  row_length: 128
  batch_rows: 32
train:
  time: 25m
  optimizer:
    name: muon
    learning_rate: 0.014
    base_width: 64
    embedding_rate: 4
    schedule: linear
    warmup_steps: 100
    weight_decay: 0.1
    expert_iterations: 3
    expert_every: 4
  checkpoint_every: 2000
  eval_every: 4000
decode: {length_penalty: 1.0}
