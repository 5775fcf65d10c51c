# Fine-tunes Qwen3-30B-A3B (Yang et al. 2025) for translation with LoRA, on one H100. Not tuned. With
# your data in my.yaml, which extends this preset:
#   gshard-moe import --source=Qwen/Qwen3-30B-A3B --output=models/qwen3
#   gshard-moe train --init_from=models/qwen3 --config=my.yaml --workdir=runs/qwen3
model:
  architecture: qwen3
  width: 2048
  hidden: 6144
  heads: 32
  kv_heads: 4
  head_size: 128
  norm_epsilon: 1.0e-6
  rope_base: 1000000
  encoder_layers: 0
  decoder_layers: 48
  num_experts: 128
  expert_hidden: 768
  moe_every: 1
  activation: swiglu
  tie_output: false
  scale_embeddings: false
  dropout: 0
  dtype: bfloat16
  remat: true
  routing: {top_k: 8, capacity_factor: null, second_expert: all, balance_weight: 0.001}
data:
  vocab: {size: 151936}
  row_length: 512
  batch_rows: 16
train:
  steps: 2000
  label_smoothing: 0
  eval_every: 0  # validation merges the adapters in float32, which one card cannot hold
  lora: {rank: 8, precision: bfloat16}
  optimizer: {schedule: linear}
