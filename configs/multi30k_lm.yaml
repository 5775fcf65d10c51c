# A language model of Multi30k's English captions, in Mixtral's shape.
extends: multi30k
model: {encoder_layers: 0, architecture: llama, moe_every: 1, expert_hidden: 128}
data:
  directions: [en]
  vocab: {size: 3000, target_size: null}
train: {steps: 1000, eval_every: 500, checkpoint_every: 500, eval_sentences: 2000, label_smoothing: 0}
