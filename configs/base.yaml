# Transformer-base's sizes, with experts, for one GPU. Give data.directions and data.train.
# It has been compiled for h100:1, but not run or tuned.
model:
  architecture: qwen3
  activation: swiglu
  width: 512
  hidden: 1408
  heads: 8
  encoder_layers: 6
  decoder_layers: 6
  num_experts: 32
  expert_hidden: 704
  tie_output: false
  routing: {capacity_factor: null, second_expert: all}
data:
  vocab: {size: 64000, target_size: 32000}
  row_length: 128
  batch_rows: 256
train:
  time: 12h
  optimizer:
    name: muon
    learning_rate: 0.002
    base_width: 512
    schedule: wsd
    warmup_steps: 2000
    weight_decay: 0.1
  checkpoint_every: 5000
  eval_every: 10000
