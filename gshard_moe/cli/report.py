"""Write report.html: curves, scores, the experts' load and samples, on one page.

It scores the test set, or else the dev set, unless `eval` has done so.

Example:
  gshard-moe report --workdir=runs/quickstart
"""

import gshard_moe
from gshard_moe.cli import flags
from gshard_moe.cli.devices import running_jax


def define(values: flags.Flags) -> None:
    flags.text(values, "workdir", "The run folder.")
    flags.text(values, "step", "latest, best or a number.", "latest")
    flags.define_changes(values)
    flags.define_devices(values)


def run(values: flags.Flags) -> None:
    workdir = flags.required(values, "workdir")
    with running_jax(values):
        print(
            gshard_moe.write_report(
                workdir, step=values.step, mesh=values.mesh, overrides=values.set
            )
        )
