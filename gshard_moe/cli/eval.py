"""Score checkpoints with BLEU, chrF and chrF++, or a language model with perplexity.

Examples:
  gshard-moe eval --workdir=runs/multi30k --step=best
  gshard-moe eval --workdir=runs/multi30k --set data.test='other/news.{lang}' --json
  gshard-moe eval --workdir=runs/multi30k --split=dev --watch
"""

import json

import gshard_moe
from gshard_moe.cli import flags
from gshard_moe.cli.devices import running_jax
from gshard_moe.errors import UserError


def define(values: flags.Flags) -> None:
    flags.define_decoding(values)
    flags.text(values, "step", "latest, best, all or a number.", "latest")
    flags.switch(values, "watch", "Score each checkpoint as it is saved, until training finishes.")
    flags.define_additions(values)
    flags.define_scoring(values)


def run(values: flags.Flags) -> None:
    workdir = flags.required(values, "workdir")
    if values.watch and values["step"].present and values.step != "all":
        raise UserError("--watch scores every checkpoint. Leave out --step.")
    if values.watch and values.ensemble:
        raise UserError("--watch follows one run. Leave out --ensemble.")
    options = {
        "mesh": values.mesh,
        "overrides": flags.overrides(values),
        "spbleu_model": values.spbleu_model,
        "glossary": values.glossary,
    }
    with running_jax(values):
        from gshard_moe.cli import score_tables

        if values.watch:
            checkpoints = gshard_moe.watch(workdir, values.split, **options)
            return score_tables.follow(checkpoints, values.json)
        found = gshard_moe.evaluate(
            workdir, values.split, values.step, ensemble=values.ensemble, **options
        )
        if values.json:
            return print(json.dumps(found, indent=2))
        if values.step == "all":
            return score_tables.show_steps(found)
        for summary in found if isinstance(found, list) else [found]:
            score_tables.show_summary(summary)
