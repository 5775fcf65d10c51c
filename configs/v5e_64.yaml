# The paper's 12-layer model with 64 experts, for v5e:8x8. Give data.train. Not tuned.
extends: paper/moe_128e_12l
model:
  num_experts: 64
  routing: {z_weight: 0.001}
data: {batch_rows: 1024}
train: {steps: 200000}
