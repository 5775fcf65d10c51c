# GShard's largest model (Lepikhin et al. 2020), for v3:32x32. Its corpus is not public, so give
# data.train. The row length and the number of steps are our choices.
model:
  width: 1024
  hidden: 8192
  heads: 16
  head_size: 128
  encoder_layers: 18
  decoder_layers: 18
  num_experts: 2048
  dropout: 0.1
  remat: exchanges
  routing: {group_size: 2048, capacity_factor: 1.0, second_expert: random, z_weight: 0}
data:
  directions: [xx-en]
  vocab: {size: 64000, target_size: 32000}
  temperature: 5
  row_length: 256
  batch_rows: 16384
train:
  steps: 250000
  optimizer:
    name: adafactor
    learning_rate: 0.01
    schedule: flat_rsqrt
    warmup_steps: 10000
    clip_norm: null
  eval_every: 5000
decode: {batch_size: 2048}
