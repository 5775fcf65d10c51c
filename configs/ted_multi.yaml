# Every language of the TED talks corpus (Qi et al. 2018) into English, for one accelerator or a few.
# It has about Transformer-base's FLOPs, and is not tuned. Preparing the set needs the tensorflow extra.
model:
  architecture: qwen3
  activation: swiglu
  width: 512
  hidden: 1408
  heads: 8
  kv_heads: 4
  encoder_layers: 6
  decoder_layers: 6
  num_experts: 16
  routing: {group_size: 2048}
data:
  directions: [xx-en]
  train: tfds:ted_multi_translate
  dev: tfds:ted_multi_translate
  test: tfds:ted_multi_translate
  vocab: {size: 64000, target_size: 16000}
  row_length: 128
  batch_rows: 256
train:
  steps: 100000
  optimizer: {name: adafactor, learning_rate: 0.01, base_width: 512, schedule: flat_rsqrt, warmup_steps: 10000}
  checkpoint_every: 2500
  eval_every: 5000
