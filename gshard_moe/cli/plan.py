"""Size a run before renting hardware.

Example:
  gshard-moe plan --config=paper/moe_2048e_36l --topology=v3:32x32 --compile
"""

import json
from typing import Any

from gshard_moe.cli import flags
from gshard_moe.cli.terminal import print_table


def define(values: flags.Flags) -> None:
    flags.define_config(values)
    help = "CHIP:SHAPE, in chips, as in v3:32x32, v4:4x4x4 or h100:8."
    flags.text(values, "topology", help, "v5e:2x2")
    flags.define_mesh(values)
    flags.switch(values, "compile", "Ask the TPU compiler. Needs the tpu extra, but no TPU.")
    flags.switch(values, "json", "Print JSON in place of a table.")


def run(values: flags.Flags) -> None:
    from gshard_moe.config import load_config
    from gshard_moe.planning.topology import Topology

    config = load_config(flags.required(values, "config"), flags.overrides(values))
    topology = Topology.parse(values.topology)

    import jax

    jax.config.update("jax_platforms", "cpu")  # planning never opens an accelerator

    from gshard_moe.planning.plan import plan

    summary = plan(config, topology, values.mesh, values.compile)
    if values.json:
        print(json.dumps(summary, indent=2))
    else:
        _show(summary)


def _show(summary: dict[str, Any]) -> None:
    from gshard_moe.sharding.mesh import format_mesh

    def gib(size: int) -> str:
        return f"{size / 2**30:,.3f} GiB"

    memory, seconds = summary["estimated_bytes"], summary["estimated_seconds"]
    compiled = []
    if "collectives" in summary:
        compiled = [["memory a device, compiled", gib(summary["bytes_per_device"])]]
        compiled += [[f"  {kind} ops", str(n)] for kind, n in summary["collectives"].items()]
    print_table(
        f"{summary['topology']}: {summary['devices']} devices, {format_mesh(summary['mesh'])}",
        ["", ""],
        [
            ["parameters", f"{summary['parameters']:,}"],
            ["active for one token", f"{summary['active_parameters']:,}"],
            ["tokens a step, on each side", f"{summary['tokens_per_step']:,}"],
            ["FLOPs a step", f"{summary['flops_per_step']:.3g}"],
            ["all-to-all a step and device", gib(summary["all_to_all_bytes_per_device"])],
        ],
        [
            ["step time at peak rates, estimated", f"{sum(seconds.values()):.3g} s"],
            *([f"  {kind}", f"{value:.3g} s"] for kind, value in seconds.items()),
        ],
        [
            ["memory a device, estimated", gib(sum(memory.values()))],
            *([f"  {kind}", gib(size)] for kind, size in memory.items()),
            *compiled,
        ],
    )
    if summary["padding_rows"]:
        print(
            f"{summary['padding_rows']} rows of padding give each device whole routing groups. "
            "Raise data.batch_rows, or lower model.routing.group_size."
        )
    verdict = "It fits" if summary["fits"] else "It does not fit"
    print(f"{verdict} in a device's {summary['device_memory'] / 2**30:g} GiB.")
    for line in summary["advice"]:
        print(f"  {line}")
