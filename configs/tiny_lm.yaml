# The smallest language model, on the English phrases of `cldr`. For tests and first tries.
extends: tiny
model: {encoder_layers: 0}
data: {directions: [en]}
train: {steps: 200}
