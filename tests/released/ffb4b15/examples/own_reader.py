"""A reader for gettext catalogues, in which programs keep their translated messages.

gshard-moe check --plugin=examples/own_reader.py --config=tiny --set data.directions=de-en \
    --set 'data.train={path: locale/*.po, options: {written_in: en}}'
"""

from collections.abc import Iterator

from babel.messages import pofile

import gshard_moe


@gshard_moe.register_reader("po")
def read_catalogue(file: gshard_moe.SourceFile, written_in: str) -> Iterator[dict[str, str]]:
    with file.open() as stream:
        catalogue = pofile.read_po(stream)
    if not catalogue.locale:
        raise gshard_moe.UserError(f"{file.name} has no Language header.")
    for message in catalogue:
        if not message.id or message.fuzzy:  # the header, or a translation that nobody checked
            continue
        file.line = message.lineno or 0  # where `check` shows its findings
        texts = {written_in: message.id, str(catalogue.locale): message.string or ""}
        yield {key: text if isinstance(text, str) else text[0] for key, text in texts.items()}
