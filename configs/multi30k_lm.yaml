# A language model of Multi30k's English captions.
extends: multi30k
model: {encoder_layers: 0, expert_hidden: 128}
data:
  directions: [en]
  vocab: {size: 3000, target_size: null}
train: {steps: 1000, eval_every: 500, checkpoint_every: 500, eval_sentences: 2000, label_smoothing: 0}
