"""Check in about a minute that a job can start: devices, network, kernels, workdir and corpus.

It takes the flags of `train`. Launch it in the same way, on every host. It exits with status 1 if a
check fails.

Example:
  gshard-moe doctor --config=multi30k --workdir=gs://bucket/multi30k
"""

import json

import gshard_moe
from gshard_moe.cli import flags, train
from gshard_moe.cli.devices import running_jax
from gshard_moe.cli.terminal import printable
from gshard_moe.errors import RunError


def define(values: flags.Flags) -> None:
    train.define(values)
    flags.switch(values, "json", "Print the findings as JSON.")


def run(values: flags.Flags) -> None:
    findings = []
    with running_jax(values):
        from gshard_moe.cluster.processes import leader_first

        config, folder = leader_first(lambda: train.config_and_folder(values))
        options = {"mesh": values.mesh, "init_from": values.init_from}
        for finding in gshard_moe.diagnose(config, folder, **options):
            findings.append(finding)
            if not values.json:
                print(
                    f"{finding.status:<8}{finding.check:<12}{printable(finding.text)}", flush=True
                )
        if values.json:
            print(json.dumps([finding._asdict() for finding in findings], indent=2))
    if failed := [finding.check for finding in findings if finding.status == "failed"]:
        raise RunError(f"These checks failed: {', '.join(failed)}.")
