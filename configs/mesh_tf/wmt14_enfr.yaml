# Mesh-TensorFlow's translation model (Shazeer et al. 2018), for v3:16x16: width 1024, and about
# 5B parameters on 512 cores. The other sizes, the batch and the optimizer's settings are our choices.
model:
  width: 1024
  hidden: 163840
  heads: 128
  head_size: 128
  encoder_layers: 6
  decoder_layers: 6
  num_experts: 1
sharding: {layout: mesh_tf}
data:
  directions: [en-fr]
  train: tfds:wmt14_translate/fr-en
  dev: tfds:wmt14_translate/fr-en
  test: tfds:wmt14_translate/fr-en
  vocab: {size: 32000}
  row_length: 256
  batch_rows: 256
train:
  optimizer: {name: adafactor, learning_rate: 0.01, schedule: flat_rsqrt, warmup_steps: 10000}
  eval_every: 5000
