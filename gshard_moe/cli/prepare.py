"""Tokenise a corpus once, into a folder that training streams from.

The same command resumes after a kill, and adds new sources or files without redoing the others.

Example:
  gshard-moe prepare --config=my.yaml --output=gs://bucket/corpus --scheduler=tcp://head:8786
  gshard-moe train --config=my.yaml --set data.prepared=gs://bucket/corpus
"""

import json
import os
import shlex

import gshard_moe
from gshard_moe.cli import check, flags
from gshard_moe.cli.terminal import printable


def define(values: flags.Flags) -> None:
    flags.define_config(values)
    flags.text(values, "output", "A new folder, or one that was prepared before.")
    flags.text(values, "init_from", "Prepare for fine-tuning this run.")
    flags.text(values, "workdir", "Prepare for resuming this run, by default with its own config.")
    flags.define_scheduler(values)
    flags.switch(values, "json", "Print JSON in place of tables.")


def run(values: flags.Flags) -> None:
    output = flags.required(values, "output")
    runs = {"init_from": values.init_from, "workdir": values.workdir}
    config = gshard_moe.load_run_config(values.config, flags.overrides(values), **runs)
    flags.load_plugins(values)
    summary = gshard_moe.prepare(config, output, scheduler=values.scheduler, **runs)
    if values.json:
        print(json.dumps(summary, indent=2))
        return
    check.show(summary)
    folder = output if "://" in output else os.path.abspath(os.path.expanduser(output))
    print(f"To train on it, add: --set data.prepared={printable(shlex.quote(folder))}")
