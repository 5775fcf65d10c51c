"""Audit the corpus before training on it.

Example:
  gshard-moe check --config=multi30k
"""

import json
from typing import Any

import gshard_moe
from gshard_moe.cli import flags
from gshard_moe.cli.terminal import print_table, printable


def define(values: flags.Flags) -> None:
    flags.define_config(values)
    flags.switch(values, "json", "Print JSON in place of tables.")


def run(values: flags.Flags) -> None:
    config = gshard_moe.load_config(flags.required(values, "config"), flags.overrides(values))
    flags.load_plugins(values)
    summary = gshard_moe.check(config)
    if values.json:
        print(json.dumps(summary, indent=2))
    else:
        _show(summary)


def _show(summary: dict[str, Any]) -> None:
    def sides(entry: dict[str, Any], key: str, form: str) -> str:
        return " / ".join(format(entry[side][key], form) for side in shown)

    translates = any(entry["source"]["mean_tokens"] for entry in summary["directions"].values())
    shown = ("source", "target") if translates else ("target",)
    entries = sorted(summary["directions"].items(), key=lambda item: -item[1]["train"])
    splits = ["train", "dev", "test"]
    print_table(
        "Sizes (source / target)" if translates else "Sizes",
        ["direction", *splits, "share", "epochs", "tokens per sentence", "per character", "bytes"],
        [
            [
                name,
                *(f"{entry[split]:,}" for split in splits),
                f"{entry['share']:.1%}",
                f"{entry['epochs']:,.1f}",
                sides(entry, "mean_tokens", ".1f"),
                sides(entry, "tokens_per_character", ".2f"),
                sides(entry, "byte_fallback", ".1%"),
            ]
            for name, entry in entries
        ],
    )
    keys = [
        "empty",
        "too_long",
        "duplicates",
        "copies",
        "wrong_script",
        "dev_leaked",
        "test_leaked",
    ]
    print_table(
        "Findings, in pairs" if translates else "Findings, in lines",
        ["direction", *(key.replace("_", " ") for key in keys), "misaligned"],
        [
            [
                name,
                *(f"{entry[key]:,}" for key in keys),
                f"{sum(s['last'] - s['first'] + 1 for s in entry['misaligned']):,}",
            ]
            for name, entry in entries
        ],
    )
    print(
        "\n".join(f"Warning: {printable(text)}" for text in summary["warnings"]) or "No warnings."
    )
