"""Score checkpoints with BLEU and chrF, or a language model with perplexity.

Examples:
  gshard-moe eval --workdir=runs/multi30k --step=best
  gshard-moe eval --workdir=runs/multi30k --set data.test='other/news.{lang}' --json
"""

import json
from typing import Any

import gshard_moe
from gshard_moe.cli import flags
from gshard_moe.cli.devices import running_jax
from gshard_moe.cli.terminal import print_table


def define(values: flags.Flags) -> None:
    flags.define_decoding(values)
    flags.text(values, "step", "latest, best, all or a number.", "latest")
    flags.define_split(values)
    flags.switch(values, "json", "Print JSON in place of tables.")


def run(values: flags.Flags) -> None:
    workdir = flags.required(values, "workdir")
    with running_jax(values):
        found = gshard_moe.evaluate(
            workdir, values.split, values.step, mesh=values.mesh, overrides=flags.overrides(values)
        )
        if values.json:
            return print(json.dumps(found, indent=2))
        for summary in found if isinstance(found, list) else [found]:
            show = _show_perplexity if "perplexity" in summary else _show
            show(summary)


def _show_perplexity(summary: dict[str, Any]) -> None:
    rows = summary["languages"] | ({"all": summary} if len(summary["languages"]) > 1 else {})
    print_table(
        f"Step {summary['step']}, {summary['name']} set",
        ["language", "tokens", "perplexity per token", "bits per byte"],
        [
            [name, f"{row['tokens']:,}", f"{row['perplexity']:.2f}", f"{row['bits_per_byte']:.3f}"]
            for name, row in rows.items()
        ],
    )


def _show(summary: dict[str, Any]) -> None:
    def scores(entry: dict[str, Any], prefix: str = "") -> list[str]:
        return [f"{entry[prefix + metric]:.2f}" for metric in ("bleu", "chrf")]

    directions = sorted(summary["directions"].items(), key=lambda item: -item[1]["train_pairs"])
    print_table(
        f"Step {summary['step']}, {summary['name']} set",
        ["direction", "tier", "train pairs", "sentences", "BLEU", "chrF"],
        [
            [
                name,
                d["tier"] or "unseen",
                f"{d['train_pairs']:,}",
                f"{d['sentences']:,}",
                *scores(d),
            ]
            for name, d in directions
        ],
        [
            *(["mean", name, "", "", *scores(tier)] for name, tier in summary["tiers"].items()),
            ["mean", "all", "", "", *scores(summary, "mean_")],
        ],
        left=2,
    )
    signatures: dict[str, list[str]] = {}
    for name, entry in directions:
        signatures.setdefault(entry["signature"], []).append(name)
    for signature, names in signatures.items():
        print(f"BLEU {signature}" + (f" ({', '.join(names)})" if len(signatures) > 1 else ""))
    print(f"Translations are in {directions[0][1]['hypotheses'].rpartition('/')[0]}\n")
    columns = ["direction", "source", "hypothesis", "reference"]
    print_table("Samples", columns, [[s[c] for c in columns] for s in summary["samples"]], left=4)
