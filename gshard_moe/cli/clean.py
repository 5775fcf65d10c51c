"""Write the training text without the pairs that `check` flags.

HTML entities and garbled text are repaired. The new folder also gets lists of what was removed and
repaired, and a config that trains on the rest.
The input is never changed.

Example:
  gshard-moe clean --config=my.yaml --output=cleaned --remove=duplicates,leaked
"""

import json
import shlex

import gshard_moe
from gshard_moe.cli import flags
from gshard_moe.cli.terminal import print_table, printable


def define(values: flags.Flags) -> None:
    flags.define_config(values)
    flags.text(values, "output", "A new folder to write.")
    flags.text(
        values,
        "remove",
        "The kinds to remove, with commas between them. By default all: empty, too_long, "
        "duplicates, copies, wrong_script, markup, wrong_language, misaligned and leaked; and "
        "entities and garbled, whose pairs are repaired and kept.",
    )
    flags.define_scheduler(values)
    flags.switch(values, "json", "Print JSON in place of a table.")


def run(values: flags.Flags) -> None:
    config = gshard_moe.load_config(flags.required(values, "config"), flags.overrides(values))
    flags.load_plugins(values)
    kinds = None if values.remove is None else flags.items(values, "remove")
    output = flags.required(values, "output")
    summary = gshard_moe.clean(config, output, kinds, scheduler=values.scheduler)
    if values.json:
        print(json.dumps(summary, indent=2))
        return
    counts = summary["reasons"] | {"bad_rows": summary["bad_rows"]}
    print_table("Removed", ["kind", "count"], [[kind, f"{n:,}"] for kind, n in counts.items()])
    listing, written = printable(summary["list"]), printable(shlex.quote(summary["config"]))
    print(f"Kept {summary['kept']:,} and removed {summary['removed']:,}; {listing} lists them.")
    if repairs := [f"{kind} in {n:,}" for kind, n in summary["repaired"].items() if n]:
        print(f"Repaired: {', '.join(repairs)}; {printable(summary['repaired_list'])} lists them.")
    print(f"To train on the rest: gshard-moe train --config={written} --workdir=RUN")
