# GShard's 50B model, for v3:16x16.
extends: moe_512e_36l.yaml
model: {encoder_layers: 6, decoder_layers: 6}
