"""A few real sentences, and the forms in which corpora hold them."""

import io
import tarfile

from gshard_moe.config import DataConfig
from gshard_moe.data.corpus.discovery import held_out_corpus, training_corpus

PAIRS = [
    ("Der Zug fährt um acht Uhr ab.", "The train leaves at eight."),
    ("Wo ist der nächste Brunnen?", "Where is the nearest well?"),
    ("Salz & Pfeffer stehen auf dem Tisch.", "Salt & pepper are on the table."),
    ("Wir streichen morgen den Zaun.", "We will paint the fence tomorrow."),
    ("Die Brücke ist seit Mai gesperrt.", "The bridge has been closed since May."),
    ("Bring bitte zwei Kerzen mit.", "Please bring two candles."),
]
GERMAN, ENGLISH = map(list, zip(*PAIRS, strict=True))


def text(lines):
    return "".join(f"{line}\n" for line in lines)


def table(rows):
    return text("\t".join(map(str, row)) for row in rows)


def tar(files):
    with tarfile.open(fileobj=(buffer := io.BytesIO()), mode="w") as archive:
        for name, content in files.items():
            content = content.encode() if isinstance(content, str) else content
            entry = tarfile.TarInfo(name)
            entry.size = len(content)
            archive.addfile(entry, io.BytesIO(content))
    return buffer.getvalue()


def report(source, directions="de-en"):
    [found] = training_corpus(DataConfig(train=source, directions=directions)).sources
    return found


def held_out(source, split="test"):
    [bitext] = held_out_corpus(DataConfig(directions="de-en", **{split: source}), split, [])
    return list(bitext.lines())
