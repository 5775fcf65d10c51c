# GShard's 37B model, for v3:8x8.
extends: moe_2048e_36l.yaml
model: {num_experts: 128}
data: {batch_rows: 4096}
train: {steps: 1000000}
