"""What each way of decoding gains and costs, against the run's own beam search.

    python benchmarks/decoding_options.py --workdir=runs/a --ensemble=runs/b --source_lang=de \\
        --source=test.de.gz --reference=test.en.gz
"""

import functools
import gzip
from pathlib import Path

import sacrebleu

import gshard_moe
import timing

OPTIONS = {
    "greedy": {"beam_size": 1},
    "bfloat16": {"precision": "bfloat16"},
    "int8": {"precision": "int8"},
    "ensemble": {},
    "mbr_8": {"mbr": 8},
    "mbr_32": {"mbr": 32},
}
ROUNDS = 2


def main() -> None:
    parser = timing.command_line(__doc__, OPTIONS)
    for name in "workdir", "ensemble", "source", "reference":
        parser.add_argument(f"--{name}", type=Path, required=True)
    parser.add_argument("--source_lang")
    flags = parser.parse_args()
    texts = (gzip.decompress(path.read_bytes()) for path in (flags.source, flags.reference))
    sources, references = (text.decode().splitlines() for text in texts)
    found = {}

    def run(key: str, translator: gshard_moe.Translator) -> None:
        found[key] = translator.translate(sources, None, flags.source_lang, **OPTIONS.get(key, {}))

    runs = {}
    for key in "beam", *flags.keys:
        others = [flags.ensemble] if key == "ensemble" else []
        translator = gshard_moe.Translator.load(flags.workdir, ensemble=others)
        runs[key] = functools.partial(run, key, translator)
    seconds = timing.alternate(runs, ROUNDS)
    metrics = {"BLEU": sacrebleu.corpus_bleu, "chrF": sacrebleu.corpus_chrf}
    scores = {
        key: {name: round(metric(own, [references]).score, 2) for name, metric in metrics.items()}
        for key, own in found.items()
    }
    timing.report(seconds, {key: timing.ratio(seconds, key, "beam") for key in runs}, scores=scores)


if __name__ == "__main__":
    main()
