"""Compare expert counts with a dense model, or the values of any other setting.

The same command resumes, and trains only what is missing.

Examples:
  gshard-moe sweep --config=multi30k --workdir=runs/sweep --num_experts=8,32 --equal=time
  gshard-moe sweep --config=multi30k --workdir=runs/where --vary=model.experts_in=both,decoder
"""

import json
from pathlib import Path
from typing import Any

import gshard_moe
from gshard_moe.cli import flags
from gshard_moe.cli.devices import running_jax
from gshard_moe.cli.progress import showing_progress
from gshard_moe.errors import UserError


def define(values: flags.Flags) -> None:
    flags.text(values, "config", "A YAML file or a preset.")
    flags.text(values, "workdir", "Holds a folder for each run. By default, runs/NAME-sweep.")
    flags.text(values, "num_experts", "The counts to train beside the dense model.", "8,32")
    flags.text(
        values, "vary", "KEY=A,B: compare these values with the first, and not expert counts."
    )
    flags.text(values, "equal", "What all runs get the same of: flops or time.", "flops")
    flags.number(values, "seeds", "Repeat each run with this many seeds. By default, 1.")
    flags.number(values, "steps", "Train each run up to this step; at equal time, the first run.")
    flags.define_split(values)
    flags.switch(values, "json", "Print JSON in place of tables.")
    flags.define_changes(values)
    flags.define_devices(values)


def run(values: flags.Flags) -> None:
    from gshard_moe.cli.score_tables import show_sweep, sweep_tables
    from gshard_moe.cluster.processes import on_leader
    from gshard_moe.report.tables import write_tables
    from gshard_moe.storage.paths import as_path

    counts, overrides = _counts(values), flags.overrides(values)
    if values.vary is None or values["num_experts"].present:
        overrides.append(f"model.num_experts={max(counts)}")
    name = flags.required(values, "config")
    config = gshard_moe.load_config(name, overrides)
    workdir = values.workdir or Path("runs", f"{Path(name).stem}-sweep")
    options: dict[str, Any] = {key: values[key].value for key in ("split", "mesh", "equal", "vary")}
    with running_jax(values):
        with showing_progress(config.train.steps) as progress:
            summary = gshard_moe.run_sweep(
                config,
                workdir,
                counts,
                [progress],
                seeds=values.seeds or 1,
                before_run=lambda own: progress.restart(own.train.steps),
                **options,
            )
        page = on_leader(lambda: str(gshard_moe.write_report(workdir)))
        tables = {f"{name}.{summary['split']}": x for name, x in sweep_tables(summary).items()}
        on_leader(lambda: write_tables(as_path(workdir) / "tables", tables))
        if values.json:
            print(json.dumps(summary, indent=2))
        else:
            show_sweep(summary)
            print(f"The sweep's page is {page}")


def _counts(values: flags.Flags) -> set[int]:
    counts = flags.expert_counts(values)
    if values.vary is None and not counts - {1}:
        raise UserError(
            f"--num_experts lists counts of 2 or more, as in 8,32; got '{values.num_experts}'."
        )
    if values.vary is not None and values["num_experts"].present and len(counts) != 1:
        raise UserError(f"With --vary, --num_experts is one count; got '{values.num_experts}'.")
    return counts
