"""Score two runs or checkpoints on the same test set, with paired intervals.

Usage: gshard-moe compare RUN_A RUN_B [FLAGS]

Each is a run folder or a checkpoint's folder. Gains are of B over A.

Examples:
  gshard-moe compare --step=best runs/dense runs/e8
  gshard-moe compare runs/e8/checkpoints/2000 runs/e8/checkpoints/4000 --json
"""

import json
from typing import Any

import gshard_moe
from gshard_moe.cli import flags, score_tables
from gshard_moe.cli.devices import running_jax
from gshard_moe.cli.terminal import print_table, printable

ARGUMENTS = ("RUN_A", "RUN_B")


def define(values: flags.Flags) -> None:
    flags.define_decoding(values)
    del values.workdir
    help = "latest, best or a number; or one for each run, as in 2000,best."
    flags.text(values, "step", help, "latest")
    score_tables.define_scoring(values)


def run(values: flags.Flags, run_a: str, run_b: str) -> None:
    steps = [step.strip() for step in values.step.split(",")]
    with running_jax(values):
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
        comparisons = found if isinstance(found, list) else [found]
        for letter, summary in zip("AB", comparisons[0]["runs"], strict=True):
            workdir = summary["measured"]["checkpoint"]["workdir"]
            print(f"{letter} is {printable(workdir)}, step {summary['step']}")
        print()
        for comparison in comparisons:
            _show(comparison["name"], *comparison["runs"])
        print(score_tables.ABOUT_INTERVALS)


def _show(name: str, a: dict[str, Any], b: dict[str, Any]) -> None:
    from gshard_moe.evaluation.groups import telling_means

    def bleu(scores: dict[str, Any]) -> list[str]:
        # From the gain, as a direction may be in one tier for A and in another for B.
        baseline = max(scores["bleu"] - scores["gain"], 0)
        return [f"{baseline:.2f}", f"{scores['bleu']:.2f}", *score_tables.gain_cells(scores)]

    overall = [score_tables.overall(summary) for summary in (a, b)]
    means = telling_means(b) | {"all": overall[1] | {key: b[key] for key in ("gain", "interval")}}
    print_table(
        f"BLEU on the {name} set",
        ["direction", "A", "B", "gain", "95% interval"],
        [[direction, *bleu(entry)] for direction, entry in score_tables.by_size(b)],
        [[f"mean, {label}", *bleu(scores)] for label, scores in means.items()],
    )
    print_table(
        "Means over all directions",
        ["run", *score_tables.figures(overall[0])],
        [
            [letter, *score_tables.figures(scores).values()]
            for letter, scores in zip("AB", overall, strict=True)
        ],
    )
    notes = (note for summary in (a, b) for note in score_tables.language_notes(summary, False))
    for note in [*score_tables.blank_notes(b), *dict.fromkeys(notes)]:
        print(note)
