"""Size a run before renting hardware.

Examples:
  gshard-moe plan --config=paper/moe_2048e_36l --topology=v3:32x32 --compile
  gshard-moe plan --config=v5e_64 --topology=h100:8 --compile
  gshard-moe plan --config=gpt_300m --topology=v5e:2x4 --rank
  gshard-moe plan --config=nllb_moe_54b --topology=h200:32 --network_gbps=100
"""

import json
from typing import Any

import gshard_moe
from gshard_moe.cli import flags
from gshard_moe.cli.terminal import print_table
from gshard_moe.hardware.chips import NETWORK_GBPS

_MOST_SHOWN = 12


def define(values: flags.Flags) -> None:
    flags.define_config(values)
    flags.text(values, "init_from", "Plan to fine-tune this run.")
    help = "CHIP:SHAPE, in chips, as in v3:32x32, v4:4x4x4 or h100:8."
    flags.text(values, "topology", help, "v5e:2x2")
    help = f"Gigabits per second from each GPU to other hosts. By default {NETWORK_GBPS}."
    flags.real(values, "network_gbps", help)
    flags.define_mesh(values)
    help = "Ask the chip's compiler. Needs the tpu or the cuda extra, but no chip."
    flags.switch(values, "compile", help)
    flags.switch(values, "rank", "Also rank every legal mesh and layout for the topology.")
    flags.switch(values, "json", "Print JSON in place of a table.")


def run(values: flags.Flags) -> None:
    config = flags.config(values)

    import jax

    jax.config.update("jax_platforms", "cpu")  # planning never opens an accelerator
    flags.load_plugins(values)
    gbps = NETWORK_GBPS if values.network_gbps is None else values.network_gbps
    summary = gshard_moe.plan(
        config, values.topology, values.mesh, values.compile, values.rank, gbps
    )
    if values.json:
        print(json.dumps(summary, indent=2))
    else:
        _show_verdict(summary)
        _show(summary)
        _show_weights(summary)
        if values.rank:
            _show_ranking(summary["ranking"])


def _size(count: float) -> str:
    power = min(max(int(count).bit_length() - 1, 10) // 10, 4)
    return f"{count / 1024**power:,.2f} {' KMGT'[power]}iB"


def _show_verdict(summary: dict[str, Any]) -> None:
    print(
        f"{'It fits' if summary['fits'] else 'It does not fit'}: a device needs "
        f"{_size(summary['bytes_per_device'])}, and has {_size(summary['device_memory'])}."
    )
    for line in summary["advice"]:
        print(f"  {line}")
    if slices := list(filter(None, summary["smallest_slices"].values())):
        print(f"The smallest slices that it fits as it is, by estimates: {', '.join(slices)}.")
    if steps := summary["steps"]:
        print(
            f"At peak rates, {steps:,} steps take {summary['estimated_hours']:,.1f} hours.", end=" "
        )
    print(
        f"A checkpoint holds {_size(summary['checkpoint_bytes'])}, and the workdir up to "
        f"{_size(summary['workdir_bytes'])}."
    )
    if summary["cache_bytes"] == 0:
        print("A host needs next to no disk for the corpus.")
    else:
        known = summary["cache_bytes"] and f"about {_size(summary['cache_bytes'])} of disk"
        print(
            f"Each host needs {known or 'disk for about 1.5 times the text'} to tokenise the "
            "corpus, unless you `prepare` it first."
        )
    for text in summary["warnings"]:
        print(f"Warning: {text}")
    print()


def _show_weights(summary: dict[str, Any]) -> None:
    def dimensions(entry: dict[str, Any]) -> str:
        pairs = zip(entry["shape"], entry["mesh_axes"], strict=True)
        return " x ".join(f"{n}/{'+'.join(axes)}" if axes else str(n) for n, axes in pairs)

    print_table(
        "Weights",
        ["name", "each dimension, and the mesh axes that split it", "per device"],
        [
            [name, dimensions(w), _size(w["bytes_per_device"])]
            for name, w in summary["weights"].items()
        ],
        left=2,
    )


def _show_ranking(entries: list[dict[str, Any]]) -> None:
    from gshard_moe.sharding.mesh import format_mesh

    print_table(
        f"The best of {len(entries)} choices, by estimates (--json has all)",
        ["sharding.layout", "--mesh", "step time", "memory per device", "fits"],
        [
            [
                entry["layout"],
                format_mesh(entry["mesh"]),
                f"{entry['seconds']:.3g} s",
                _size(entry["bytes_per_device"]),
                "yes" if entry["fits"] else "no",
            ]
            for entry in entries[:_MOST_SHOWN]
        ],
        left=2,
    )


def _show(summary: dict[str, Any]) -> None:
    from gshard_moe.sharding.mesh import format_mesh

    memory, seconds = summary["estimated_bytes"], summary["estimated_seconds"]
    compiled = []
    if "collectives" in summary:
        compiled = [["memory per device, compiled", _size(summary["bytes_per_device"])]]
        compiled += [[f"  {kind} ops", str(n)] for kind, n in summary["collectives"].items()]
        if total := summary["collectives"].get("all-to-all"):
            overlapped = summary["overlapped_all_to_alls"]
            compiled += [["  all-to-alls that overlap a matmul", f"{overlapped} of {total}"]]
    print_table(
        f"{summary['topology']}: {summary['devices']} devices, {format_mesh(summary['mesh'])}, "
        f"layout {summary['layout']}",
        ["", ""],
        [
            ["parameters", f"{summary['parameters']:,}"],
            ["active for one token", f"{summary['active_parameters']:,}"],
            ["trained", f"{summary['trained_parameters']:,}"],
            ["target tokens per step", f"{summary['tokens_per_step']:,}"],
            ["FLOPs per step", f"{summary['flops_per_step']:.3g}"],
            ["all-to-all per step and device", _size(summary["all_to_all_bytes_per_device"])],
        ],
        [
            ["step time at peak rates, estimated", f"{sum(seconds.values()):.3g} s"],
            *([f"  {kind}", f"{value:.3g} s"] for kind, value in seconds.items()),
        ],
        [
            ["memory per device, estimated", _size(sum(memory.values()))],
            *([f"  {kind}", _size(size)] for kind, size in memory.items()),
            *compiled,
        ],
    )
