"""Score two runs or checkpoints on the same test set, with paired intervals.

Usage: gshard-moe compare RUN_A RUN_B [FLAGS]

Each is a run folder or a checkpoint's folder. Gains are of B over A.

Examples:
  gshard-moe compare --step=best runs/dense runs/e8
  gshard-moe compare runs/e8/checkpoints/2000 runs/e8/checkpoints/4000 --json
"""

import json

import gshard_moe
from gshard_moe.cli import flags
from gshard_moe.cli.devices import running_jax

ARGUMENTS = ("RUN_A", "RUN_B")


def define(values: flags.Flags) -> None:
    flags.define_decoding(values)
    del values.workdir
    help = "latest, best or a number; or one for each run, as in 2000,best."
    flags.text(values, "step", help, "latest")
    flags.define_scoring(values)


def run(values: flags.Flags, run_a: str, run_b: str) -> None:
    steps = [step.strip() for step in values.step.split(",")]
    with running_jax(values):
        from gshard_moe.cli.score_tables import show_comparisons

        found = gshard_moe.compare(
            run_a,
            run_b,
            values.split,
            steps if len(steps) > 1 else steps[0],
            mesh=values.mesh,
            overrides=flags.overrides(values),
            spbleu_model=values.spbleu_model,
        )
        if values.json:
            return print(json.dumps(found, indent=2))
        show_comparisons(found if isinstance(found, list) else [found])
