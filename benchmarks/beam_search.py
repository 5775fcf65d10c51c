"""Beam 4 against Transformers' `generate`, with random weights and equal lengths. Takes --json."""

import functools
from collections.abc import Callable

import jax
import numpy as np
import torch
from flax import nnx

import timing
from gshard_moe.config import Config
from gshard_moe.decoding.translator import search
from gshard_moe.layers.noise import hash_key
from gshard_moe.layers.weights import split_weights
from gshard_moe.models import VocabSizes, build_model
from nllb import nllb
from peers import DEVICE, on_device
from shapes import shape

SENTENCES, LENGTH, BEAMS = 64, 32, 4


def ours(config: Config, source_BL: np.ndarray) -> Callable[[], None]:
    size = config.data.vocab.size
    model = nnx.jit(lambda: build_model(config.model, VocabSizes(size), nnx.Rngs(hash_key(0))))()
    graph, weights = split_weights(model)
    # A large length penalty makes every output run to its limit, which is checked below.
    # The cache has the room that `Translator` gives it by default.
    options = {"beams": BEAMS, "steps": 2 * LENGTH + 17, "alpha": 8.0, "keep": 1}
    run = jax.jit(functools.partial(search, graph, np.ones(size, bool), end=size - 1, **options))
    start_B, limit_B = np.zeros(SENTENCES, np.int32), np.full(SENTENCES, LENGTH - 1)

    def decode() -> None:
        assert (
            run(weights, source_BL, source_BL >= 0, start_B, limit_B).length_BK == LENGTH - 1
        ).all()

    return decode


def peer(config: Config, source_BL: np.ndarray) -> Callable[[], None]:
    model, source = on_device(nllb, config).eval(), torch.tensor(source_BL, device=DEVICE)

    @torch.inference_mode()
    def decode() -> None:
        found = model.generate(
            source, num_beams=BEAMS, min_new_tokens=LENGTH, max_new_tokens=LENGTH
        )
        assert found.cpu().shape == (SENTENCES, LENGTH + 1)

    return decode


def main() -> None:
    config = shape("small")
    source_BL = np.random.default_rng(0).integers(3, 3000, (SENTENCES, LENGTH))
    contenders = {"ours": ours(config, source_BL), "peer": peer(config, source_BL)}
    seconds = timing.alternate(contenders, 5)
    timing.report(seconds, {"beam4_vs_peer": timing.ratio(seconds, "peer", "ours")})


if __name__ == "__main__":
    main()
