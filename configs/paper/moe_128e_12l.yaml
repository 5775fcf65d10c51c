# GShard's 12.5B model, for v3:8x8.
extends: moe_128e_36l.yaml
model: {encoder_layers: 6, decoder_layers: 6}
