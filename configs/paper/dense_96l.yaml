# GShard's dense baseline of 96 layers and 2.3B parameters, for v3:32x32. Give data.train.
# The pipeline and its microbatches are our choice.
extends: paper/moe_2048e_36l
model: {num_experts: 1, encoder_layers: 48, decoder_layers: 48, head_size: 64}
sharding: {layout: pipeline, pipeline_microbatches: 32}
train: {eval_every: 0}  # scoring is not pipelined, and would gather all the weights
