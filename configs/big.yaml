# Transformer-big's sizes, with experts, for eight GPUs. Give data.directions and data.train.
# It has been compiled for h100:8, but not run or tuned.
extends: base
model: {width: 1024, hidden: 2816, heads: 16, num_experts: 64, expert_hidden: 1408}
data: {batch_rows: 1024}
train: {time: 48h}
