"""CTranslate2 as a contender, with its fastest matrix library, threading and batch size."""

import functools
import itertools
import multiprocessing
import os
import platform
import sys
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import ctranslate2
import numpy as np
from ctranslate2 import specs

import timing
from gshard_moe.config import ModelConfig

BATCH_SIZES = 8, 16, 32, 64, 128
CORES = os.cpu_count() or 1
LIBRARIES: dict[str, dict[str, str]] = {"default": {}}
if platform.machine() == "x86_64":
    LIBRARIES = {
        "oneDNN": {"CT2_USE_MKL": "0"},
        "MKL": {"CT2_USE_MKL": "1", "CT2_USE_EXPERIMENTAL_PACKED_GEMM": "1"},
    }

Tokens = Sequence[Sequence[str]]


class Settings(NamedTuple):
    library: str
    workers: int  # which share the cores
    batch_size: int


def save_random(model: ModelConfig, tokens: list[str], folder: Path) -> None:
    """A dense model with the FLOPs of `model`: a layer of experts becomes as wide as those used."""
    rng, M = np.random.default_rng(0), model.width

    def matrix(outputs: int, inputs: int) -> np.ndarray:
        return rng.standard_normal((outputs, inputs), np.float32) * inputs**-0.5

    layers = model.encoder_layers, model.decoder_layers
    spec = specs.TransformerSpec.from_config(layers, model.heads, rms_norm=True)
    table = matrix(len(tokens), M)
    spec.encoder.embeddings[0].weight = spec.decoder.embeddings.weight = table
    spec.decoder.projection.weight = table
    normed = [spec.encoder, spec.decoder]
    for stack in spec.encoder, spec.decoder:
        for number, layer in enumerate(stack.layer, 1):
            is_sparse = number % model.moe_every == 0
            H = model.expert_width * model.active_experts if is_sparse else model.hidden
            layer.ffn.linear_0.weight, layer.ffn.linear_1.weight = matrix(H, M), matrix(M, H)
            attentions = [(layer.self_attention, (3, 1))]
            attentions += [(layer.attention, (1, 2, 1))] if stack is spec.decoder else []
            for attention, widths in attentions:
                for linear, width in zip(attention.linear, widths, strict=True):
                    linear.weight = matrix(width * M, M)
            normed += [layer.ffn, *(attention for attention, _ in attentions)]
    for owner in normed:
        owner.layer_norm.gamma = np.ones(M, np.float32)
    spec.register_source_vocabulary(tokens)
    spec.register_target_vocabulary(tokens)
    spec.validate()
    spec.optimize()
    folder.mkdir()
    spec.save(str(folder))


def fastest(
    folder: Path, compute_type: str, trial: Tokens, rounds: int, **options: Any
) -> tuple[Callable[[Tokens], Tokens], Settings]:
    """A function that translates, with the settings that were fastest on `trial`, and those."""

    def translate(settings: Settings, sources: Tokens) -> Tokens:
        arguments = folder, compute_type, settings, sources, options
        return _process(settings.library).submit(_translate, *arguments).result()

    def best(choices: list[Settings]) -> Settings:
        print(f"Trying {len(choices)} settings of CTranslate2", file=sys.stderr)
        runs = {str(choice): functools.partial(translate, choice, trial) for choice in choices}
        seconds = timing.alternate(runs, rounds)
        return min(choices, key=lambda choice: min(seconds[str(choice)]))

    library = best([Settings(library, CORES, 16) for library in LIBRARIES]).library
    workers = [count for count in range(1, CORES + 1) if CORES % count == 0]
    grid = itertools.product(workers, BATCH_SIZES)
    settings = best([Settings(library, n, size) for n, size in grid if n * size <= len(trial)])
    return functools.partial(translate, settings), settings


@functools.cache
def _process(library: str) -> ProcessPoolExecutor:
    """CTranslate2 chooses its matrix library once in a process."""
    context = multiprocessing.get_context("spawn")
    return ProcessPoolExecutor(1, context, initializer=_choose, initargs=(library,))


def _choose(library: str) -> None:
    os.environ.update(LIBRARIES[library])


def _translate(
    folder: Path, compute_type: str, settings: Settings, sources: Tokens, options: dict[str, Any]
) -> Tokens:
    has_encoder = "static_prompt" not in options
    kind = ctranslate2.Translator if has_encoder else ctranslate2.Generator
    model, size = _model(kind, folder, compute_type, settings.workers), settings.batch_size
    if has_encoder:
        results = model.translate_batch(sources, max_batch_size=size, **options)
        return [result.hypotheses[0] for result in results]
    results = model.generate_batch(sources, max_batch_size=size, **options)
    return [result.sequences[0] for result in results]


@functools.cache
def _model(kind: Any, folder: Path, compute_type: str, workers: int) -> Any:
    threads = {"inter_threads": workers, "intra_threads": CORES // workers}
    return kind(str(folder), compute_type=compute_type, **threads)
