"""One contender of gpu_check.py, in a process of its own, at each of its stage's sizes.

It compiles beside the other workers, and then waits for a line on stdin, which says that the GPU
is its alone. JAX and PyTorch never share a process, as neither gives its memory to the other.
"""

import functools
import gc
import json
import shutil
import statistics
import subprocess
import sys
import time
import traceback
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from gshard_moe.config import Config
from gshard_moe.models.sizes import step_flops
from shapes import DROPLESS, shape, vocab_sizes

Run = Callable[[], object]
Record = dict[str, Any]

EXPERTS = 8, 64
WARM_UPS, LEAST_ROUNDS = 3, 10
LEAST_SECONDS = 1.0  # long enough for the clocks to settle under the power limit
SMI_FIELDS = "name", "clocks.sm", "clocks.max.sm", "clocks.mem", "power.draw", "power.limit"


class JaxContender:
    def __init__(self, stage: str, name: str, needs_gpu: bool) -> None:
        import jax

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
        return ours.OurStep(config) if self.stage == "step" else ours.our_layer(config)

    def release(self) -> None:
        gc.collect()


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


Contender = JaxContender | TorchContender


def product_size(config: Config) -> int:
    return 2 * config.model.hidden


def useful_flops(stage: str, config: Config) -> int:
    if stage == "step":
        return step_flops(config, vocab_sizes(config))
    if stage == "product":
        return 2 * product_size(config) ** 3
    model = config.model
    rows = config.data.batch_rows * config.data.row_length * model.routing.top_k
    return 3 * 2 * rows * 2 * model.width * model.hidden


def prepare(contender: Contender, config: Config) -> Run | Record | None:
    """The compiled contender, or its failure, or None if it is to be built in its own turn."""
    if not contender.compiles:
        return None
    try:
        return contender.build(config)
    except Exception as error:
        if "out of memory" in str(error).lower():  # the other workers may have had it
            return None
        return failure()


def measure(contender: Contender, config: Config, prepared: Run | Record | None) -> Record:
    if isinstance(prepared, dict):
        return prepared
    try:
        run = prepared or contender.build(config)
        seconds = repeat(run)
        return {
            "seconds": statistics.median(seconds),
            "least": min(seconds),
            "most": max(seconds),
            "flops_per_second": useful_flops(contender.stage, config) / statistics.median(seconds),
            "device": contender.device,
            "library": contender.library,
            "under_load": read_gpu(run),
        }
    except Exception:
        return failure()


def failure() -> Record:
    return {"error": traceback.format_exc()[-4000:]}


def repeat(run: Run) -> list[float]:
    for _ in range(WARM_UPS):
        run()
    seconds: list[float] = []
    while len(seconds) < LEAST_ROUNDS or sum(seconds) < LEAST_SECONDS:
        start = time.perf_counter()
        run()
        seconds.append(time.perf_counter() - start)
    return seconds


def read_gpu(run: Run) -> dict[str, str]:
    """What nvidia-smi says of the first GPU, while `run` keeps it busy."""
    if not shutil.which("nvidia-smi"):
        return {}
    command = ["nvidia-smi", f"--query-gpu={','.join(SMI_FIELDS)}", "--format=csv,noheader"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as smi:
        while smi.poll() is None:
            run()
        values = smi.stdout.readline().strip().split(", ")
    return dict(zip(SMI_FIELDS, values, strict=False))


def main() -> None:
    output, stage, name, size, *overrides = sys.argv[1:]
    if name == "ours_dropless":
        overrides.append(DROPLESS)
    configs = {f"{stage}_e{n}": shape(size, *overrides, f"model.num_experts={n}") for n in EXPERTS}
    if stage == "product":
        configs = {stage: shape(size, *overrides)}
    kind = JaxContender if name.startswith(("ours", "xla")) else TorchContender
    contender = kind(stage, name, needs_gpu=size == "gpu")

    with ThreadPoolExecutor() as pool:
        each = pool.map if kind is JaxContender else map  # torch.compile is not safe in threads
        built = each(functools.partial(prepare, contender), configs.values())
        prepared = dict(zip(configs, built, strict=True))
    contender.release()
    Path(output).touch()  # says that it is ready
    if not sys.stdin.readline():
        return
    for case, config in configs.items():
        record = measure(contender, config, prepared.pop(case))
        with open(output, "a") as file:
            print(json.dumps([case, record]), file=file)
        contender.release()


if __name__ == "__main__":
    main()
