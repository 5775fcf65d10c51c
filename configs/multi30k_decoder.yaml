# The task of `multi30k` without an encoder, in Mixtral's shape.
extends: multi30k
model:
  architecture: llama
  kv_heads: null
  encoder_layers: 0
  decoder_layers: 4
  moe_every: 1
data:
  vocab: {size: 8000, target_size: null}
  row_length: 128
  batch_rows: 16
