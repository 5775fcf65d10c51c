# All twelve directions among Multi30k's four languages, in a model that trains in minutes.
extends: multi30k
model: {width: 64, hidden: 176, expert_hidden: 88, dropout: 0}
data:
  directions: [cs-de, cs-en, cs-fr, de-cs, de-en, de-fr, en-cs, en-de, en-fr, fr-cs, fr-de, fr-en]
  vocab: {size: 4000, target_size: null}
train:
  steps: 1000
  optimizer: {learning_rate: 0.015, warmup_steps: 50}
  eval_every: 0
