"""What gpu_worker.py times. Each contender imports only its own library."""

import functools
import gc
import os
import tempfile
from collections.abc import Callable
from pathlib import Path

from gshard_moe.config import Config
from shapes import random_rows

Run = Callable[[], object]


def product_size(config: Config) -> int:
    return 2 * config.model.hidden


def try_lead(name: str) -> None:
    """Changes for which the compiled program is better in some ways and worse in others."""
    from gshard_moe.kernels import choice

    if name == "ours_larger_loss_chunk":
        choice.loss_chunk = lambda platform: 2**28
    if name == "ours_merged_dots":
        flags = os.environ.get("XLA_FLAGS", "")
        os.environ["XLA_FLAGS"] = f"{flags} --xla_gpu_dot_merger_threshold_mb=4096"


class JaxContender:
    def __init__(self, stage: str, name: str, needs_gpu: bool) -> None:
        import jax

        try_lead(name)
        if needs_gpu and jax.default_backend() != "gpu":
            raise RuntimeError(
                "JAX finds no GPU. Install the extra `cuda`, or `cuda12` for a driver before 580."
            )
        self.stage, self.name = stage, name
        self.device = jax.devices()[0].device_kind
        self.library = f"JAX {jax.__version__}"
        self.compiles = True

    def build(self, config: Config) -> Run:
        import ours

        if self.stage == "product":
            return ours.products(product_size(config), config.model.dtype)["XLA"]
        if self.stage == "layer":
            return ours.our_layer(config)
        if self.stage == "decoding":
            return our_search(config)
        return lora_step(config) if config.train.lora.rank else ours.OurStep(config)

    def release(self) -> None:
        gc.collect()


def our_search(config: Config) -> Run:
    import beam_search

    source_BL = random_rows(config)[:, 0, : beam_search.LENGTH]
    run = beam_search.ours(beam_search.random_model(config), source_BL, config.model.dtype)
    run()  # which compiles it
    return run


def lora_step(config: Config) -> Run:
    from gshard_moe.runs.reduced import to_stored
    from gshard_moe.training.step import State, TrainStep
    from ours import OurStep

    class LoraStep(OurStep):
        def _evenly_routed(self) -> State:
            """The adapters. The frozen weights route unevenly, but nothing is dropped."""
            plain = config.updated(train=config.train.updated(lora={}))
            whole = TrainStep(plain, self.program.vocab, self.program.mesh).initial_state()
            base = to_stored(whole.weights, config.train.lora.precision)
            self.update = functools.partial(self.update, base=base)
            return self.program.initial_state()

    return LoraStep(config)


class TorchContender:
    def __init__(self, stage: str, name: str, needs_gpu: bool) -> None:
        import torch
        import transformers

        import peers

        on_gpu = peers.DEVICE == "cuda"
        if needs_gpu and not on_gpu:
            raise RuntimeError("PyTorch finds no GPU. Install a CUDA build of it.")
        self.stage, self.name = stage, name
        self.device = torch.cuda.get_device_name() if on_gpu else "cpu"
        self.library = f"PyTorch {torch.__version__}, Transformers {transformers.__version__}"
        self.compiles = name.endswith("_compiled")

    def build(self, config: Config) -> Run:
        import peers

        if self.stage == "product":
            return peers.product(product_size(config), config.model.dtype)
        if self.stage == "step":
            run = peers.PeerStep(config, self.compiles)
        else:
            run = peers.PeerLayer(self.name.removesuffix("_compiled"), config, self.compiles)
        run.warm_up()
        self.release()
        return run

    def release(self) -> None:
        import torch

        gc.collect()
        torch.cuda.empty_cache()


class CTranslate2Contender:
    """It cannot run experts, so it gets a dense model of equal FLOPs."""

    def __init__(self, stage: str, name: str, needs_gpu: bool) -> None:
        import ctranslate2

        on_gpu = ctranslate2.get_cuda_device_count() > 0
        if needs_gpu and not on_gpu:
            raise RuntimeError("CTranslate2 finds no GPU.")
        self.stage, self.name = stage, name
        self.device, self._dtype = ("cuda", "float16") if on_gpu else ("cpu", "float32")
        self.library = f"CTranslate2 {ctranslate2.__version__}, in {self._dtype}"
        self.compiles = True  # so that it writes its model while the others compile

    def build(self, config: Config) -> Run:
        import ctranslate2

        from beam_search import BEAMS, LENGTH
        from ctranslate2_peer import save_random

        tokens = ["<unk>", "<s>", "</s>", *map(str, range(3, config.data.vocab.size))]
        with tempfile.TemporaryDirectory() as scratch:
            save_random(config.model, tokens, folder := Path(scratch, "model"))
            translator = ctranslate2.Translator(str(folder), self.device, compute_type=self._dtype)
        sources = random_rows(config)[:, 0, :LENGTH].astype(str).tolist()
        lengths = {"min_decoding_length": LENGTH, "max_decoding_length": LENGTH}

        def run() -> None:
            results = translator.translate_batch(sources, beam_size=BEAMS, **lengths)
            assert all(len(result.hypotheses[0]) == LENGTH for result in results)

        return run

    def release(self) -> None:
        gc.collect()


Contender = JaxContender | TorchContender | CTranslate2Contender
