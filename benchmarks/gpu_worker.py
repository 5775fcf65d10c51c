"""One contender of gpu_check.py, in a process of its own, at each of its stage's sizes.

It compiles beside the other workers, and then waits for a line on stdin, which says that the GPU
is its alone. JAX and PyTorch never share a process, as neither gives its memory to the other.
"""

import functools
import json
import shutil
import statistics
import subprocess
import sys
import time
import traceback
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from gpu_contenders import (
    Contender,
    CTranslate2Contender,
    JaxContender,
    Run,
    TorchContender,
    product_size,
)
from gpu_stages import is_peer
from gshard_moe.config import Config
from gshard_moe.models.sizes import step_flops
from shapes import DROPLESS, shape, vocab_sizes

Record = dict[str, Any]

EXPERTS = 8, 64
SETTINGS = {
    "lora": ["train.lora={rank: 16, precision: bfloat16}", DROPLESS],
    # All sentences at once, as the peer takes them. A tied output layer would repeat one token.
    "decoding": ["decode.batch_size=128", "model.tie_output=false"],
}
WARM_UPS, LEAST_ROUNDS = 3, 10
LEAST_SECONDS = 1.0  # long enough for the clocks to settle under the power limit
SMI_FIELDS = "name", "clocks.sm", "clocks.max.sm", "clocks.mem", "power.draw", "power.limit"


def cases(stage: str, name: str, size: str, overrides: list[str]) -> dict[str, Config]:
    if name == "ours_dropless":
        overrides = [*overrides, DROPLESS]
    if stage in ("step", "layer"):
        return {f"{stage}_e{n}": shape(size, *overrides, f"model.num_experts={n}") for n in EXPERTS}
    if stage == "fine_grained":
        fewer_rows = ["data.batch_rows=32"] if size == "trial" else []
        config = shape(stage, "model.dtype=bfloat16", *fewer_rows, *overrides)
        return {stage: config.updated(model=config.model.dense()) if name == "dense" else config}
    return {stage: shape(size, *SETTINGS.get(stage, []), *overrides)}


def useful_flops(stage: str, config: Config) -> int | None:
    if stage == "decoding":  # which is bound by memory
        return None
    if stage == "product":
        return 2 * product_size(config) ** 3
    if stage != "layer":
        return step_flops(config, vocab_sizes(config))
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
        flops = useful_flops(contender.stage, config)
        return {
            "seconds": statistics.median(seconds),
            "least": min(seconds),
            "most": max(seconds),
            "flops_per_second": flops and flops / statistics.median(seconds),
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
    configs = cases(stage, name, size, overrides)
    peer = CTranslate2Contender if name == "ctranslate2" else TorchContender
    kind = peer if is_peer(name) else JaxContender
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
