"""Copy a run's weights without the optimizer, averaged if you like.

Example:
  gshard-moe export --workdir=runs/multi30k --output=models/multi30k --average_last=3
"""

import logging

from gshard_moe.cli import flags
from gshard_moe.cli.devices import running_jax

log = logging.getLogger(__name__)


def define(values: flags.Flags) -> None:
    flags.define_conversion(values)
    flags.number(values, "average_last", "Average this many checkpoints, ending with --step.")


def run(values: flags.Flags) -> None:
    from gshard_moe.runs.folder import RunFolder

    source, output = (RunFolder(flags.required(values, name)) for name in ("workdir", "output"))
    with running_jax(values):
        from gshard_moe.convert.export import export

        count, overrides = values.average_last or 1, flags.overrides(values)
        steps = export(source, output, values.step, count, values.mesh, overrides)
    what = "The mean of steps" if len(steps) > 1 else "Step"
    log.info("%s %s is in %s", what, ", ".join(map(str, steps)), output.path)
