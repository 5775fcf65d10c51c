"""Audit the corpus before training on it.

Example:
  gshard-moe check --config=multi30k
"""

import json
from collections.abc import Mapping, Sequence
from typing import Any

import gshard_moe
from gshard_moe.cli import flags
from gshard_moe.cli.terminal import print_table, printable

_COUNTS = (
    "empty",
    "too_long",
    "duplicates",
    "copies",
    "wrong_script",
    "markup",
    "entities",
    "garbled",
)
_EXAMPLES, _SHOWN_CHARACTERS = 3, 70


def define(values: flags.Flags) -> None:
    flags.define_config(values)
    flags.text(values, "init_from", "Count tokens as fine-tuning this run would.")
    flags.define_scheduler(values)
    flags.switch(values, "json", "Print JSON in place of tables.")


def run(values: flags.Flags) -> None:
    config = flags.config(values)
    flags.load_plugins(values)
    summary = gshard_moe.check(config, init_from=values.init_from, scheduler=values.scheduler)
    if values.json:
        print(json.dumps(summary, indent=2))
    else:
        show(summary)


def show(summary: dict[str, Any]) -> None:
    def sides(entry: dict[str, Any], key: str, form: str) -> str:
        return " / ".join(format(entry[side][key], form) for side in shown)

    translates = any(entry["source"]["mean_tokens"] for entry in summary["directions"].values())
    shown = ("source", "target") if translates else ("target",)
    entries = sorted(summary["directions"].items(), key=lambda item: -item[1]["train"])
    splits = ["train", "dev", "test"]
    tokens = ["tokens per sentence", "per character", "bytes", "unknown"]
    print_table(
        "Sizes (source / target)" if translates else "Sizes",
        ["direction", *splits, "share", "epochs", *tokens],
        [
            [
                name,
                *(f"{entry[split]:,}" for split in splits),
                f"{entry['share']:.1%}",
                "?" if entry["epochs"] is None else f"{entry['epochs']:,.1f}",
                sides(entry, "mean_tokens", ".1f"),
                sides(entry, "tokens_per_character", ".2f"),
                sides(entry, "byte_fallback", ".1%"),
                sides(entry, "unknown", ","),
            ]
            for name, entry in entries
        ],
    )
    unit = "pairs" if translates else "lines"
    held_out = [key for key in entries[0][1] if key.startswith(("dev_", "test_"))]
    _show_findings(f"Findings, in {unit}", "direction", entries, held_out)
    sources = [(source["name"], source) for source in summary["sources"]]
    if len(sources) > 1 or sources[0][1]["bad_rows"]:
        _show_findings("Findings by source", "source", sources, ["bad_rows"])
    _show_examples([entry for _, entry in [*entries, *sources]])
    for text in summary["notes"]:
        print(printable(text))
    print(
        "\n".join(f"Warning: {printable(text)}" for text in summary["warnings"]) or "No warnings."
    )


def _show_findings(
    title: str, heading: str, entries: Sequence[tuple[str, Any]], more: Sequence[str]
) -> None:
    # All the columns would not fit a terminal.
    keys = [key for key in (*_COUNTS, *more) if any(entry[key] for _, entry in entries)]
    print_table(
        title,
        [heading, *(key.replace("_", " ") for key in keys), "misaligned", "wrong language"],
        [
            [
                name,
                *(f"{entry[key]:,}" for key in keys),
                f"{sum(s['last'] - s['first'] + 1 for s in entry['misaligned']):,}",
                f"{entry['wrong_language']:,} of {entry['identified']:,}",
            ]
            for name, entry in entries
        ],
    )


def _show_examples(entries: Sequence[Mapping[str, Any]]) -> None:
    lines: dict[str, dict[str, str]] = {}  # by kind and place
    for entry in entries:
        for kind, examples in entry["examples"].items():
            own = lines.setdefault(kind, {})
            for example in examples[: _EXAMPLES - len(own)]:
                own[f"{example['file']}, line {example['line']}"] = _described(example)
    for kind, own in lines.items():
        print(f"{kind.replace('_', ' ').capitalize()}, for example:")
        print("".join(printable(f"  {place}: {text}") + "\n" for place, text in own.items()))


def _described(example: Mapping[str, Any]) -> str:
    if "reason" in example:
        return str(example["reason"])
    texts = [example[side] for side in ("source", "target") if example[side]]
    text = " ||| ".join(t[:_SHOWN_CHARACTERS] + "..." * (len(t) > _SHOWN_CHARACTERS) for t in texts)
    if place := example.get("in_training"):
        return f"{text} (also at {place['file']}, line {place['line']})"
    return f"{text} (looks like '{example['language']}')" if "language" in example else text
