"""What a config needs on a topology, and what to change if it does not fit."""

from collections.abc import Iterator
from typing import Any

from gshard_moe.config import Config
from gshard_moe.config.run import require_config
from gshard_moe.data.corpus.disk import cache_bytes
from gshard_moe.data.prepared.folder import with_prepared
from gshard_moe.errors import RunError, UserError
from gshard_moe.hardware.chips import GIB, NETWORK_GBPS
from gshard_moe.models.sizes import idle_parameters, step_flops
from gshard_moe.planning import estimate
from gshard_moe.planning.compiler import compile_for
from gshard_moe.planning.ranking import abstract_program, ranking, smallest_slices
from gshard_moe.planning.topology import Topology
from gshard_moe.sharding.mesh import MeshSizes, format_mesh
from gshard_moe.sharding.placement import device_bytes
from gshard_moe.training import footprint
from gshard_moe.training.step import TrainStep


def plan(
    config: Config,
    topology: str = "v5e:2x2",
    mesh: MeshSizes = None,
    compile: bool = False,
    rank: bool = False,
    network_gbps: float = NETWORK_GBPS,
) -> dict[str, Any]:
    """The memory and step time of `config` on chips that need not be here, as in `plan --json`.

    `compile` asks the chips' compiler, and `rank` also ranks every legal mesh and layout.
    `network_gbps` is the speed of each GPU's link to other hosts, in gigabits per second.
    """
    require_config(config)
    chips = Topology.parse(topology, network_gbps)
    doubts = []
    try:
        config = with_prepared(config, has_vocabulary=False)
    except (UserError, RunError) as error:  # a plan is often made before the corpus is prepared
        doubts.append(f"These figures are for the config's own rows and vocabulary: {error}")
    summary = _summary(config, chips, mesh, compile)
    summary["warnings"] += doubts
    if config.train.objective != "cross_entropy":
        summary["warnings"].append("These figures are for cross-entropy, not for train.objective.")
    exceeds_default = summary["bytes_per_device"] > 0.75 * chips.device_memory
    if summary["fits"] and not chips.is_tpu and exceeds_default:
        summary["warnings"].append(
            "JAX takes only 75% of a GPU's memory, which is too little for this step. Raise "
            "XLA_CLIENT_MEM_FRACTION, and leave NCCL a few GiB."
        )
    summary["smallest_slices"] = {} if summary["fits"] else smallest_slices(config)
    if rank:
        summary["ranking"] = ranking(config, chips)
    return summary


def _summary(config: Config, topology: Topology, mesh: MeshSizes, compile: bool) -> dict[str, Any]:
    try:
        sizes = topology.mesh(config, mesh)
    except UserError as error:
        raise UserError(f"On {topology}: {error}") from None
    program = abstract_program(config, sizes)
    memory = footprint.memory(program, topology.device)
    seconds = estimate.step_seconds(program, topology)
    steps = None if config.train.epochs else config.train.steps  # no corpus is read
    if config.train.seconds:
        steps = round(config.train.seconds / sum(seconds.values()))
    summary: dict[str, Any] = {
        "topology": str(topology),
        "devices": topology.devices,
        "layout": config.sharding.layout,
        "mesh": sizes,
        "parameters": program.parameters,
        "active_parameters": program.parameters - idle_parameters(config.model),
        "trained_parameters": sum(w.shape.size for w in program.weights() if w.is_trained),
        "tokens_per_step": config.data.batch_rows * config.data.row_length,
        "padding_rows": program.row_AB.size - config.data.batch_rows,
        "flops_per_step": step_flops(config, program.vocab),
        "all_to_all_bytes_per_device": estimate.all_to_all_bytes(program),
        "estimated_bytes": memory,
        "estimated_seconds": seconds,
        "steps": steps,
        "estimated_hours": steps and steps * sum(seconds.values()) / 3600,
        "checkpoint_bytes": footprint.checkpoint_bytes(program),
        "workdir_bytes": footprint.workdir_bytes(program),
        "cache_bytes": cache_bytes(config.data),
        "device_memory": topology.device_memory,
        "bytes_per_device": sum(memory.values()),
        "fits": sum(memory.values()) <= topology.device_memory,
        "weights": _weights(program),
        "warnings": [*program.placement.warnings(), *program.warnings()],
    }
    to_validate = memory["weights"] + memory["optimizer"] + footprint.validation_bytes(program)
    if config.train.lora.rank and config.train.eval_every and to_validate > topology.device_memory:
        summary["warnings"].append(
            f"Validation merges LoRA's adapters, and needs {to_validate / GIB:.1f} GiB on a "
            "device. Set train.eval_every to 0, or take more devices."
        )
    if compile:
        summary |= compile_for(program.config, program.vocab, topology, sizes)
    return summary | {"advice": [] if summary["fits"] else _advice(program, topology)}


def _weights(program: TrainStep) -> dict[str, Any]:
    return {
        ".".join(map(str, path)): {
            "shape": list(w.shape),
            "mesh_axes": [
                [axes] if isinstance(axes, str) else list(axes or ()) for axes in w.sharding.spec
            ],
            "bytes_per_device": device_bytes(w),
        }
        for path, w, *_ in program.weights()
    }


def _advice(program: TrainStep, topology: Topology) -> list[str]:
    """Single changes that save memory, the largest saving first."""

    def needed(program: TrainStep) -> int:
        return sum(footprint.memory(program, topology.device).values())

    options = sorted((needed(changed), flag) for flag, changed in _changes(program))
    advice = [
        f"{flag}: about {size / GIB:.1f} GiB"
        for size, flag in options
        if size < 0.97 * needed(program)
    ]
    if not options or options[0][0] > topology.device_memory:
        advice.append("No one change is enough: combine them, try --rank, or take more devices.")
    return advice


def _changes(program: TrainStep) -> Iterator[tuple[str, TrainStep]]:
    config, sizes = program.config, dict(program.mesh.shape)
    model, train = config.model, config.train
    twice = 2 * train.microbatches
    changes: dict[str, dict[str, Any]] = {
        "model.remat=true": {"model": model.updated(remat=True)},
        "model.remat=exchanges": {"model": model.updated(remat="exchanges")},
        "model.remat=products": {"model": model.updated(remat="products")},
        "model.dtype=bfloat16": {"model": model.updated(dtype="bfloat16")},
        "sharding.layout=fsdp": {"sharding": dict(config.sharding) | {"layout": "fsdp"}},
        f"train.microbatches={twice}": {"train": train.updated(microbatches=twice)},
    }
    if train.optimizer.name != "adafactor" and train.optimizer.moments == "float32":
        for key, value in ("moments", "bfloat16"), ("name", "adafactor"):
            optimizer = train.optimizer.updated(**{key: value})
            changes[f"train.optimizer.{key}={value}"] = {
                "train": train.updated(optimizer=optimizer)
            }
    if model.num_experts == 1:  # it would be the same as `true`
        del changes["model.remat=exchanges"]
    for flag, change in changes.items():
        try:
            yield f"--set {flag}", abstract_program(config.updated(**change), sizes)
        except UserError:
            continue
    axis = "data" if sizes["data"] % 2 == 0 else "expert"
    if sizes[axis] % 2 == 0:
        sizes |= {axis: sizes[axis] // 2, "model": 2 * sizes["model"]}
        yield f"--mesh={format_mesh(sizes)}", abstract_program(config, sizes)
