"""Turn a public model into a run folder.

It takes T5, Flan-T5, mT5, MADLAD-400, Switch, M2M-100, NLLB-200, NLLB-MoE and OPUS-MT; and
Llama, Mistral, Mixtral, Qwen3 and Qwen3-MoE.

Example:
  gshard-moe import --source=google-t5/t5-small --output=models/t5
"""

import logging

import gshard_moe
from gshard_moe.cli import flags
from gshard_moe.cli.devices import running_jax

log = logging.getLogger(__name__)


def define(values: flags.Flags) -> None:
    flags.text(values, "source", "A name on the Hugging Face Hub, or a folder with config.json.")
    flags.text(values, "output", "A new folder to write.")
    flags.define_changes(values)
    flags.define_processes(values)


def run(values: flags.Flags) -> None:
    source, output = flags.required(values, "source"), flags.required(values, "output")
    with running_jax(values):
        gshard_moe.import_model(source, output, overrides=values.set)
    log.info("%s is in %s", source, output)
