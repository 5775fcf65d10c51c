# GShard's 200B model, for v3:32x32.
extends: moe_2048e_36l.yaml
model: {encoder_layers: 6, decoder_layers: 6}
