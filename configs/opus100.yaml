# The 99 languages of OPUS-100 (Zhang et al. 2020) into English, for one accelerator or a few.
# It downloads about 55 million pairs. It has about Transformer-base's FLOPs, and is not tuned.
# It was not run on the real corpus, only against a local server with the same layout.
model:
  architecture: qwen3
  activation: swiglu
  width: 512
  hidden: 1408
  heads: 8
  kv_heads: 4
  encoder_layers: 6
  decoder_layers: 6
  num_experts: 32
  routing: {group_size: 1024}
data:
  # A server cannot be searched for xx-en. Any pair also works from English, as in en-de.
  directions: [
    af-en, am-en, an-en, ar-en, as-en, az-en, be-en, bg-en, bn-en, br-en, bs-en,
    ca-en, cs-en, cy-en, da-en, de-en, dz-en, el-en, eo-en, es-en, et-en, eu-en,
    fa-en, fi-en, fr-en, fy-en, ga-en, gd-en, gl-en, gu-en, ha-en, he-en, hi-en,
    hr-en, hu-en, hy-en, id-en, ig-en, is-en, it-en, ja-en, ka-en, kk-en, km-en,
    kn-en, ko-en, ku-en, ky-en, li-en, lt-en, lv-en, mg-en, mk-en, ml-en, mn-en,
    mr-en, ms-en, mt-en, my-en, nb-en, ne-en, nl-en, nn-en, no-en, oc-en, or-en,
    pa-en, pl-en, ps-en, pt-en, ro-en, ru-en, rw-en, se-en, sh-en, si-en, sk-en,
    sl-en, sq-en, sr-en, sv-en, ta-en, te-en, tg-en, th-en, tk-en, tr-en, tt-en,
    ug-en, uk-en, ur-en, uz-en, vi-en, wa-en, xh-en, yi-en, yo-en, zh-en, zu-en,
  ]
  # Each pair has an archive. Those of an, dz, hy, mn and yo have no dev or test set.
  train: https://object.pouta.csc.fi/OPUS-100/v1.0/opus-100-corpus-{pair}-v1.0.tar.gz/opus-100-corpus/v1.0/supervised/{pair}/opus.{pair}-train.{lang}
  dev: https://object.pouta.csc.fi/OPUS-100/v1.0/opus-100-corpus-{pair}-v1.0.tar.gz/opus-100-corpus/v1.0/supervised/{pair}/opus.{pair}-dev.{lang}
  test: https://object.pouta.csc.fi/OPUS-100/v1.0/opus-100-corpus-{pair}-v1.0.tar.gz/opus-100-corpus/v1.0/supervised/{pair}/opus.{pair}-test.{lang}
  vocab: {size: 64000, target_size: 32000}
  row_length: 128
  batch_rows: 256
train:
  steps: 200000
  microbatches: 4
  optimizer: {name: adafactor, learning_rate: 0.01, base_width: 512, schedule: flat_rsqrt, warmup_steps: 10000}
  checkpoint_every: 2500
  eval_every: 10000
