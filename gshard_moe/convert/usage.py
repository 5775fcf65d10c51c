"""The README of an export: a program that translates with it, and the tokens of each direction."""

from gshard_moe.convert.stored_model import StoredModel

_HEADING = """\
# A model for {library}

Exported from gshard-moe. Run this in the folder:

```python
{program}```

`PREFIX` goes before the source's tokens, and the output starts with `START`:

| Direction | `PREFIX` | `START` |
|---|---|---|
"""
TRANSFORMERS = """\
import torch
from transformers import AutoModelForSeq2SeqLM, AutoTokenizer

tokenizer = AutoTokenizer.from_pretrained(".")
model = AutoModelForSeq2SeqLM.from_pretrained(".")


def translate(text):
    source = tokenizer.convert_tokens_to_ids([*PREFIX, *tokenizer.tokenize(text), END])
    start = tokenizer.convert_tokens_to_ids(START)
    [output] = model.generate(
        torch.tensor([source]), decoder_input_ids=torch.tensor([start]), num_beams=BEAMS
    )
    return tokenizer.decode(output, skip_special_tokens=True).strip()
"""
CTRANSLATE2_IMPORTED = """\
import ctranslate2
from transformers import AutoTokenizer

tokenizer = AutoTokenizer.from_pretrained(".")
translator = ctranslate2.Translator(".")


def translate(text):
    source = [*PREFIX, *tokenizer.tokenize(text), END]
    [result] = translator.translate_batch([source], [START], beam_size=BEAMS)
    special = tokenizer.all_special_tokens
    output = [token for token in result.hypotheses[0][len(START) :] if token not in special]
    return tokenizer.convert_tokens_to_string(output).strip()
"""
CTRANSLATE2 = """\
import ctranslate2
from sentencepiece import SentencePieceProcessor

source_pieces = SentencePieceProcessor("sentencepiece.model")
target_pieces = SentencePieceProcessor(TARGET_MODEL)
translator = ctranslate2.Translator(".")


def translate(text):
    source = [*PREFIX, *source_pieces.encode(text, out_type=str)]
    [result] = translator.translate_batch([source], [START], beam_size=BEAMS)
    return target_pieces.decode(result.hypotheses[0])
"""
CTRANSLATE2_GENERATOR = """\
import ctranslate2
from sentencepiece import SentencePieceProcessor

pieces = SentencePieceProcessor("sentencepiece.model")
generator = ctranslate2.Generator(".")


def generate(prompt):
    [result] = generator.generate_batch([[*START, *pieces.encode(prompt, out_type=str)]])
    return pieces.decode(result.sequences[0])
"""


def readme(model: StoredModel, library: str, program: str, with_start: bool, **names: str) -> str:
    """Without `with_start`, the library adds the decoder's first input itself."""
    vocabulary, sources, targets = model.vocabulary, model.tokens(0), model.tokens(1)
    rows = {}
    for direction in model.examples():
        prefix = vocabulary.source_prefix(direction)
        start = [vocabulary.start(direction.target)] * with_start
        start += vocabulary.target_prefix(direction.target)
        rows[direction] = [sources[i] for i in prefix], [targets[i] for i in start]
    values = dict(zip(("PREFIX", "START"), next(iter(rows.values())), strict=True))
    known = {**values, "END": sources[vocabulary.ends[0]], "BEAMS": model.config.decode.beam_size}
    constants = [
        f"{name} = {value!r}\n" for name, value in (known | names).items() if name in program
    ]
    imports, body = program.split("\n\n", 1)
    text = _HEADING.format(library=library, program=f"{imports}\n\n{''.join(constants)}\n{body}")
    return text + "".join(
        f"| {d} | `{prefix}` | `{start}` |\n" for d, (prefix, start) in rows.items()
    )
