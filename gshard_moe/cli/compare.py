"""Score runs or checkpoints on the same test set, with paired intervals.

Usage: gshard-moe compare RUN_A RUN_B [RUN_C ...] [FLAGS]

Each is a run folder or a checkpoint's folder. Gains are over A.

Examples:
  gshard-moe compare --step=best runs/dense runs/e8 runs/e32 --output=tables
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
    flags.text(values, "output", "A folder in which to write the tables as CSV and LaTeX.")
    flags.define_scoring(values)


def run(values: flags.Flags, run_a: str, *others: str) -> None:
    steps = [step.strip() for step in values.step.split(",")]
    with running_jax(values):
        from gshard_moe.cli.score_tables import comparison_tables, show_comparisons
        from gshard_moe.cluster.processes import on_leader
        from gshard_moe.report.tables import write_tables
        from gshard_moe.runs.claiming import require_outside_runs
        from gshard_moe.storage.paths import as_path

        if values.output:
            require_outside_runs(values.output)
        found = gshard_moe.compare(
            run_a,
            others,
            values.split,
            steps if len(steps) > 1 else steps[0],
            mesh=values.mesh,
            overrides=flags.overrides(values),
            spbleu_model=values.spbleu_model,
        )
        comparisons = found if isinstance(found, list) else [found]
        if values.output:
            tables = {
                f"{name}.{own['name']}": table
                for own in comparisons
                for name, table in comparison_tables(own).items()
            }
            on_leader(lambda: write_tables(as_path(values.output), tables))
        if values.json:
            return print(json.dumps(found, indent=2))
        show_comparisons(comparisons)
