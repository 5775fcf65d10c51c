# Mesh-TensorFlow's model of the One Billion Word benchmark, for v3:16x16: width 1024, and 4.9B
# parameters on 512 cores. The other sizes, the batch and the optimizer's settings are our choices.
extends: mesh_tf/wmt14_enfr
model: {encoder_layers: 0, hidden: 262144, heads: 256, head_size: 256}
data:
  directions: [en]
  train: {path: "tfds:lm1b", split: "train[10000:]"}
  dev: {path: "tfds:lm1b", split: "train[:10000]"}
  test: tfds:lm1b
train: {label_smoothing: 0}
