# Fine-tunes NLLB-MoE (NLLB Team 2022) on h100:16 or v5p:2x2x4. Not tuned. With your data in my.yaml,
# which extends this preset:
#   gshard-moe import --source=facebook/nllb-moe-54b --output=models/nllb
#   gshard-moe train --init_from=models/nllb --config=my.yaml --workdir=runs/nllb
model:
  architecture: m2m
  width: 2048
  hidden: 8192
  heads: 16
  encoder_layers: 24
  decoder_layers: 24
  num_experts: 128
  moe_every: 4
  dtype: bfloat16
  remat: true
  routing:
    group_size: 4096
    capacity_factor: 2.0
    second_expert: all
    normalize: after_drop
    priority: weight
    output_masking: 0.2
sharding:
  rules: {weight_embed: [data, expert], expert_embed: data}  # or each device holds 3B shared weights
data:
  vocab: {size: 256206}
  row_length: 256
  batch_rows: 256
train:
  steps: 10000
  optimizer: {learning_rate: 0.0001, warmup_steps: 1000}
