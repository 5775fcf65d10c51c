"""The README of an export: a program that translates with it, and the tokens of each direction."""

import re

from gshard_moe.config import Direction
from gshard_moe.convert import search
from gshard_moe.runs.model import TrainedModel

_HEADING = """\
# A model for {library}

Exported from gshard-moe. Run this in the folder:

```python
{program}```

{advice}

`PREFIX` goes before the source's tokens, and the output starts with `START`:

| Direction | `PREFIX` | `START` |
|---|---|---|
"""
_ON_TEXT = """\
The model gets the text as you give it. Put it in Unicode's form NFC first, with
`unicodedata.normalize("NFC", text)`, and remove invisible characters such as soft hyphens."""
_ON_PUNCTUATION = "Write quotes, dashes and ellipses in ASCII, as Moses's normalisation does."
_ON_SENTENCES = """\
Give one sentence a line, and translate each line by itself. Unlike `gshard-moe translate`, this
does not split paragraphs, protect tags, placeholders and addresses, or recase capitals."""

TRANSFORMERS = """\
import torch
from transformers import AutoModelForSeq2SeqLM, AutoTokenizer

tokenizer = AutoTokenizer.from_pretrained(".")
model = AutoModelForSeq2SeqLM.from_pretrained(".")


def translate(text):
    source = tokenizer.convert_tokens_to_ids([*PREFIX, *tokenizer.tokenize(text), END])
    start = tokenizer.convert_tokens_to_ids(START)
    # The other settings of the search are in generation_config.json.
    [output] = model.generate(
        torch.tensor([source]),
        decoder_input_ids=torch.tensor([start]),
        max_length=len(start) + $LIMIT,
    )
    return tokenizer.decode(output, skip_special_tokens=True).strip()
"""
_CTRANSLATE2_SEARCH = """\
def search(source, disable_unk=False):
    limit = $LIMIT
    [result] = translator.translate_batch(
        [source], [START], max_decoding_length=limit, disable_unk=disable_unk, **SEARCH
    )

    # With the length penalty of GNMT, which CTranslate2 lacks. An output that was cut comes last.
    def rank(hypothesis):
        tokens, logprob = hypothesis
        score = logprob / ((5 + len(tokens) + 1) / 6) ** LENGTH_PENALTY
        return AVOIDED not in tokens, len(tokens) < limit, score

    best = max(zip(result.hypotheses, result.scores), key=rank)[0]
    # Only as a last resort, since disable_unk favours a word that lacks the unknown letter.
    return search(source, True) if AVOIDED in best and not disable_unk else best
"""
CTRANSLATE2_IMPORTED = f"""\
import ctranslate2
from transformers import AutoTokenizer

tokenizer = AutoTokenizer.from_pretrained(".")
translator = ctranslate2.Translator(".")


{_CTRANSLATE2_SEARCH}

def translate(text):
    source = [*PREFIX, *tokenizer.tokenize(text), END]
    marks = [*START, *tokenizer.all_special_tokens]
    output = [token for token in search(source) if token not in marks]
    return tokenizer.convert_tokens_to_string(output).strip()
"""
CTRANSLATE2 = f"""\
import ctranslate2
from sentencepiece import SentencePieceProcessor

source_pieces = SentencePieceProcessor("sentencepiece.model")
target_pieces = SentencePieceProcessor(TARGET_MODEL)
translator = ctranslate2.Translator(".")


{_CTRANSLATE2_SEARCH}

def translate(text):
    source = [*PREFIX, *source_pieces.encode(text, out_type=str)]
    return target_pieces.decode(search(source))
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


def readme(model: TrainedModel, library: str, program: str, with_start: bool, **names: str) -> str:
    """An export's README. Without `with_start`, the library adds the decoder's first input."""
    vocabulary, sources, targets = (
        model.vocabulary,
        model.vocabulary.tokens(0),
        model.vocabulary.tokens(1),
    )
    rows = {}
    for direction in examples(model):
        prefix = vocabulary.source_prefix(direction)
        start = [vocabulary.start(direction.target)] * with_start
        start += vocabulary.target_prefix(direction.target)
        rows[direction] = [sources[i] for i in prefix], [targets[i] for i in start]
    values = dict(zip(("PREFIX", "START"), next(iter(rows.values())), strict=True))
    decode = model.config.decode
    known = {
        **values,
        "END": sources[vocabulary.ends[0]],
        "SEARCH": search.for_ctranslate2(decode),
        "AVOIDED": None if decode.verbatim else "<unk>",
        "LENGTH_PENALTY": decode.length_penalty,
        **names,
    }
    words = set(re.findall(r"\w+", program))
    constants = [f"{name} = {_literal(value)}\n" for name, value in known.items() if name in words]
    imports, body = program.replace("$LIMIT", _limit(model, program)).split("\n\n", 1)
    program = f"{imports}\n\n{''.join(constants)}\n{body}"
    text = _HEADING.format(library=library, program=program, advice=_advice(model))
    return text + "".join(
        f"| {d} | `{prefix}` | `{start}` |\n" for d, (prefix, start) in rows.items()
    )


def examples(model: TrainedModel) -> list[Direction]:
    """The directions that it was trained on; or else one that it knows."""
    if model.directions:
        return list(model.directions)
    languages = model.vocabulary.target_languages or ("de",)
    target = next((code for code in languages if code in ("de", "deu_Latn")), languages[0])
    return [Direction(model.vocabulary.choose_source(None, ["en"]), target)]


def _limit(model: TrainedModel, program: str) -> str:
    decode = model.config.decode
    if program == TRANSFORMERS:  # which counts the end mark
        return search.limit(decode, unlisted=0, more=1)
    forced = model.vocabulary.target_prefix(examples(model)[0].target)
    return search.limit(decode, unlisted=int(program == CTRANSLATE2), more=len(forced))


def _advice(model: TrainedModel) -> str:
    """What our own decoding does to the text, and here falls to the caller."""
    paragraphs = [_ON_TEXT]
    if model.vocabulary.normalized(["“"]) != ["“"]:
        paragraphs.append(_ON_PUNCTUATION)
    if model.config.model.encoder_layers:
        paragraphs.append(_ON_SENTENCES)
    return "\n\n".join(paragraphs)


def _literal(value: object) -> str:
    if not isinstance(value, dict):
        return repr(value)
    entries = "".join(f"    {key}={own!r},\n" for key, own in value.items())
    return f"dict(\n{entries})"
