"""Trying, in about a minute, what a training run will depend on."""

import collections
import functools
import socket
from collections.abc import Callable, Iterator
from typing import Literal, NamedTuple

import jax

from gshard_moe.cluster.gpus import idle_hardware
from gshard_moe.cluster.processes import on_all, require_same
from gshard_moe.config import Config
from gshard_moe.config.run import require_config
from gshard_moe.doctor import corpus, storage
from gshard_moe.doctor.exchange import check_exchange
from gshard_moe.doctor.kernels import check_kernels
from gshard_moe.errors import Doubt, RunError, UserError, first_few
from gshard_moe.hardware.memory import format_bytes, memory_at_hand
from gshard_moe.planning.ranking import largest_vocabulary
from gshard_moe.runs.record import versions
from gshard_moe.sharding.mesh import MeshSizes, format_mesh
from gshard_moe.sharding.placement import Placement
from gshard_moe.storage.buckets import explaining_buckets
from gshard_moe.storage.paths import PathName, as_path
from gshard_moe.training import footprint
from gshard_moe.training.meter import ideal_seconds
from gshard_moe.training.opening import Opened, open_run, require_same_config
from gshard_moe.training.step import TrainStep

Status = Literal["ok", "warning", "failed"]


class Finding(NamedTuple):
    """The result of one check. Unless its `status` is `ok`, the `text` says what to do."""

    check: str
    status: Status
    text: str


def diagnose(
    config: Config,
    workdir: PathName,
    *,
    mesh: MeshSizes = None,
    init_from: PathName | None = None,
) -> Iterator[Finding]:
    """Checks what `train` would need with the same arguments, and yields each finding in turn.

    It leaves `workdir` as it was. In a run of several processes, each must take all the findings.
    """
    require_config(config)
    path = as_path(workdir)

    opened = Opened(config, None, None, None)

    def settle() -> str:
        nonlocal config, opened
        opened = open_run(config, path, init_from)
        config = opened.config
        return f"{path} holds {'a run to resume' if opened.record else 'no run yet'}"

    @functools.cache
    def program() -> TrainStep:
        devices = Placement.on_devices(config.model, config.sharding, mesh).mesh
        return TrainStep(config, largest_vocabulary(config), devices)

    yield (processes := checked("processes", lambda: _processes(config, mesh)))
    if processes.status == "failed":  # they would wait for each other in different places
        return
    yield checked("devices", _devices)
    yield checked("config", settle)
    yield (fit := checked("mesh", lambda: _mesh(program())))
    if fit.status != "failed":
        yield checked("memory", lambda: _memory(program()))
        yield checked("all-to-all", lambda: check_exchange(program()))
        yield checked("kernels", lambda: check_kernels(program()))
    yield checked("workdir", lambda: storage.check_workdir(path))
    yield (text := checked("corpus", lambda: corpus.check_corpus(config)))
    if fit.status == "failed":
        return
    yield checked(
        "disk", lambda: storage.check_disk(config, path, footprint.workdir_bytes(program()))
    )
    if text.status == "ok":
        yield checked("input", lambda: corpus.check_input(opened, ideal_seconds(program())))


def _processes(config: Config, mesh: MeshSizes) -> str:
    require_same("versions of Python packages", versions())
    require_same("--mesh", mesh if mesh is None or isinstance(mesh, str) else dict(mesh))
    require_same_config(config)
    hosts = on_all(socket.gethostname)
    return f"{len(hosts)} on {len(set(hosts))} host(s), with JAX {jax.__version__}"


def _devices() -> str:
    if idle := list(idle_hardware()):
        raise UserError(" ".join(idle))
    kinds = collections.Counter(device.device_kind for device in jax.devices())
    counts = set(collections.Counter(device.process_index for device in jax.devices()).values())
    found = " and ".join(f"{count} x {kind}" for kind, count in kinds.items())
    if len(counts) > 1:
        raise UserError(
            f"Processes have from {min(counts)} to {max(counts)} devices. Give all the same number."
        )
    if len(kinds) > 1:
        raise Doubt(f"There are {found}, and all wait for the slowest. Ask for one kind.")
    return found


def _mesh(program: TrainStep) -> str:
    if wasted := [*program.placement.warnings(), *program.warnings()]:
        raise Doubt(" ".join(wasted))
    return f"{format_mesh(program.mesh.shape)}, layout {program.config.sharding.layout}"


def _memory(program: TrainStep) -> str:
    footprint.require_room(program)
    needed, at_hand = sum(footprint.on_own_devices(program).values()), memory_at_hand(program.mesh)
    found = f"about {format_bytes(needed)} of {format_bytes(at_hand)} on each device"
    if needed > at_hand:
        raise Doubt(f"A step may not fit: it needs {found}. See `gshard-moe plan --compile`.")
    return found


def checked(name: str, check: Callable[[], str]) -> Finding:
    """Every process runs `check`, which describes what is well or raises. The worst one counts."""
    outcomes = on_all(lambda: _outcome(check))
    status, text = min(outcomes, key=lambda own: ("failed", "warning", "ok").index(own[0]))
    alike = [i for i, own in enumerate(outcomes) if own[0] == status]
    if len(alike) < len(outcomes):
        text = f"In process {first_few(alike)}: {text}"
    return Finding(name, status, text)


def _outcome(check: Callable[[], str]) -> tuple[Status, str]:
    try:
        with explaining_buckets():
            return "ok", check()
    except Doubt as doubt:
        return "warning", str(doubt)
    except (UserError, RunError) as error:
        return "failed", str(error)
    except Exception as error:  # drivers and compilers raise their own kinds
        return "failed", f"{type(error).__name__}: {str(error).partition(chr(10))[0]}"
