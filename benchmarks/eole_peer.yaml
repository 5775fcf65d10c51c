# The fastest way that we found for Eole to reach 38 BLEU on Multi30k de-en, on a Zen 4.
# QK-norm is left out: Eole 0.6.4 trains with it in cross-attention, but decodes without it.
# torch_compile costs more than it can save in so short a run.
subwords: {de: 5000, en: 3000}
train:
  seed: 1
  report_every: 100
  model:
    architecture: transformer
    hidden_size: 128
    transformer_ff: 256
    heads: 4
    encoder: {layers: 2}
    decoder: {layers: 2}
    mlp_activation_fn: gated-silu
    share_decoder_embeddings: true
    embeddings: {word_vec_size: 128, position_encoding_type: Rotary, normalize: true}
    rope_config: {rotary_interleave: false}
  training:
    model_path: model
    train_steps: 1000
    save_checkpoint_steps: 25
    keep_checkpoint: 8  # earlier ones are far from the goal
    batch_type: tokens
    normalization: tokens
    batch_size: 1500
    batch_size_multiple: 8
    bucket_size: 29000  # one epoch
    num_workers: 0
    use_amp: false  # where eole_peer.py picks bfloat16, the weights are in it too
    self_attn_backend: pytorch
    log_attention_entropy: false
    param_init_method: normal
    param_init: 0.04
    optim: adamw
    learning_rate: 0.004
    decay_method: cosine  # the only schedule that ends at zero
    warmup_steps: 250
    adam_beta1: 0.8
    adam_beta2: 0.98
    weight_decay: 0.1
    max_grad_norm: 1.0
    label_smoothing: 0.05
    dropout: [0.0]
    attention_dropout: [0.0]
predict:
  beam_size: 5
  length_penalty: avg
  alpha: 1.1
  ratio: 1.5  # without it the search ends with its first finished hypothesis, and outputs are short
  block_ngram_repeat: 3
  max_length: 60
  batch_type: sents
  batch_size: 64
  compute_dtype: fp32
  self_attn_backend: pytorch
