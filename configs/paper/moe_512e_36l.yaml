# GShard's 150B model, for v3:16x16.
extends: moe_2048e_36l.yaml
model: {num_experts: 512}
data: {batch_rows: 4096}
train: {steps: 1000000}
