"""Find the best width and number of experts for a time, from a ladder of short runs.

The same command resumes. A finished ladder answers for other targets without training.

Examples:
  gshard-moe scale --config=my.yaml --workdir=runs/scale --budgets=2m,4m,8m --target=25m
  gshard-moe scale --workdir=runs/scale --target=48h --topology=h100:8
"""

import json
from pathlib import Path

import gshard_moe
from gshard_moe.cli import flags
from gshard_moe.cli.devices import running_jax
from gshard_moe.cli.progress import showing_progress
from gshard_moe.cli.terminal import print_tables, printable
from gshard_moe.errors import UserError


def define(values: flags.Flags) -> None:
    flags.text(values, "config", "A YAML file or a preset. Its width is where the ladder starts.")
    flags.text(values, "workdir", "Holds a folder for each run. By default, runs/NAME-scale.")
    flags.text(values, "budgets", "The times to train each size for, as in 2m,4m,8m.")
    flags.text(values, "target", "The time to recommend a model for, as in 25m or 48h.")
    flags.text(values, "topology", "Other chips to recommend it for, as in h100:8.")
    flags.text(values, "num_experts", "The counts to try. By default the config's, half and twice.")
    flags.text(values, "dense", "A config for the dense models, if they have their own.")
    flags.switch(values, "json", "Print JSON in place of tables.")
    flags.define_scheduler(values)
    flags.define_changes(values)
    flags.define_devices(values)


def run(values: flags.Flags) -> None:
    from gshard_moe.cluster.processes import on_leader
    from gshard_moe.report.scale_page import headline, scale_tables
    from gshard_moe.report.tables import write_tables
    from gshard_moe.storage.paths import as_path

    overrides, counts = flags.overrides(values), flags.expert_counts(values)
    if not values.config and (overrides or not values.workdir):
        raise UserError("Give a --config, or only the --workdir of a ladder, without --set.")
    config, dense = (
        gshard_moe.load_config(name, overrides) if name else None
        for name in (values.config, values.dense)
    )
    workdir = as_path(values.workdir or Path("runs", f"{Path(values.config).stem}-scale"))
    with running_jax(values):
        with showing_progress(0) as progress:
            result = gshard_moe.scale(
                *(config, workdir, flags.items(values, "budgets"), values.target, [progress]),
                num_experts=counts,
                dense=dense,
                topology=values.topology,
                mesh=values.mesh,
                scheduler=values.scheduler,
                before_run=lambda own: progress.restart(own.train.steps),
            )
        tables = scale_tables(result)
        on_leader(lambda: write_tables(workdir / "tables", tables))
        page = on_leader(lambda: str(gshard_moe.write_report(workdir)))
        if values.json:
            return print(json.dumps(result, indent=2))
        print_tables(table for name, table in tables.items() if name != "ladder")
        best, rival = (result["target"][name]["config"] for name in ("recommended", "dense"))
        print(headline(result), *result["notes"], sep="\n")
        print(printable(f"Its config is {best}, and the best dense one is {rival}"))
        print(printable(f"The ladder's page is {page}"))
