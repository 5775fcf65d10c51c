# A GPT of 300M parameters beside its embeddings, data-parallel on 8 devices, as in v3:2x2 or v5e:2x4.
# Give data.train. All sizes and settings are our choices, and are not tuned.
model:
  width: 1024
  hidden: 4096
  heads: 16
  encoder_layers: 0
  decoder_layers: 24
  num_experts: 1
  dropout: 0
  remat: true
sharding: {layout: data_parallel}
data:
  directions: [en]
  vocab: {size: 32000}
  row_length: 1024
  batch_rows: 64
train:
  label_smoothing: 0
  optimizer: {learning_rate: 0.0003, base_width: 1024, schedule: cosine, warmup_steps: 2000, beta2: 0.95, weight_decay: 0.1}
