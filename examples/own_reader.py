"""A reader for the `source ||| target` lines that word aligners such as fast_align take.

gshard-moe check --plugin=examples/own_reader.py --config=tiny --set data.directions=de-en \
    --set 'data.train={path: corpus.txt, format: bars, options: {languages: [de, en]}}'
"""

from collections.abc import Iterator

import gshard_moe


@gshard_moe.register_reader("bars")
def read_bars(file: gshard_moe.SourceFile, languages: list[str]) -> Iterator[dict[str, str]]:
    for number, line in enumerate(file.lines(), 1):
        if not line.strip():
            continue
        texts = line.split("|||")
        if len(texts) != len(languages):
            raise gshard_moe.UserError(
                f"{file.path}, line {number} has {len(texts)} texts, not {len(languages)}."
            )
        yield dict(zip(languages, texts, strict=True))
