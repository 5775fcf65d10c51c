# The smallest language model, on the English phrases of `cldr`. For tests and first tries.
extends: tiny
model: {encoder_layers: 0, architecture: llama, activation: swiglu, moe_every: 1, dtype: auto}
data: {directions: [en]}
train: {steps: 200}
