# A dense language model of a trillion parameters in GSPMD's 2D layout (Xu et al. 2021), for
# v3:32x32. Give data.train. All sizes and settings are our choices, and are not tuned.
model:
  width: 16384
  hidden: 131072
  heads: 128
  head_size: 256
  encoder_layers: 0
  decoder_layers: 156
  num_experts: 1
  moe_every: 1
  dropout: 0
  remat: true
sharding: {layout: gspmd_2d}
data:
  directions: [en]
  vocab: {size: 32000}
  row_length: 1024
  batch_rows: 256
train:
  label_smoothing: 0
  optimizer: {name: adafactor, learning_rate: 0.01, schedule: flat_rsqrt, warmup_steps: 10000}
