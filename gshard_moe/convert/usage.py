"""The README of an export: a program that translates with it, and the tokens of each direction."""

import re
from typing import Any

from gshard_moe.config import Direction
from gshard_moe.convert import search
from gshard_moe.data.tokenizers.vocabulary import Frame
from gshard_moe.runs.model import TrainedModel

_HEADING = """\
# A model for {library}

Exported from gshard-moe. Run this in the folder:

```python
{program}```

{advice}

{legend}

"""
_ON_TAGS = "`PREFIX` goes before the source's tokens, and the output starts with `START`:"
_ON_PROMPTS = "The text stands between `BEFORE` and `AFTER`, and its tokens between the others:"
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
_PROMPT = """\
    source = [*PREFIX, *tokenizer.tokenize(BEFORE + text + AFTER), *SUFFIX]
    limit = $LIMIT"""
TRANSFORMERS_PROMPTED = f"""\
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

tokenizer = AutoTokenizer.from_pretrained(".")
model = AutoModelForCausalLM.from_pretrained(".")


def $FUNCTION(text):
{_PROMPT}
    ids = torch.tensor([tokenizer.convert_tokens_to_ids(source)])
    # The other settings of the search are in generation_config.json.
    [output] = model.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=limit + 1)
    return tokenizer.decode(output[len(source) :], skip_special_tokens=True).strip()$LINE
"""
CTRANSLATE2_PROMPTED = f"""\
import ctranslate2
from transformers import AutoTokenizer

tokenizer = AutoTokenizer.from_pretrained(".")
generator = ctranslate2.Generator(".")


def $FUNCTION(text):
{_PROMPT}
    [result] = generator.generate_batch(
        [source], max_length=limit, end_token=ENDS, include_prompt_in_result=False, **SEARCH
    )

    # With the length penalty of GNMT, which CTranslate2 lacks.
    def rank(hypothesis):
        ids, logprob = hypothesis
        return len(ids) < limit, logprob / ((5 + len(ids) + 1) / 6) ** LENGTH_PENALTY

    best = max(zip(result.sequences_ids, result.scores), key=rank)[0]
    return tokenizer.decode(best, skip_special_tokens=True).strip()$LINE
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
        rows[direction] = {
            "PREFIX": [sources[i] for i in prefix],
            "START": [targets[i] for i in start],
        }
    decode = model.config.decode
    known = {
        "END": sources[vocabulary.ends[0]],
        "SEARCH": search.for_ctranslate2(decode),
        "AVOIDED": None if decode.verbatim else "<unk>",
        **names,
    }
    program = program.replace("$LIMIT", _limit(model, program))
    return _page(model, library, program, known, _ON_TAGS, rows)


def prompted_readme(model: TrainedModel, library: str, program: str) -> str:
    """That of a model without an encoder. A language model's program continues a text."""
    vocabulary, decode, rows = model.vocabulary, model.config.decode, {}
    tokens = vocabulary.tokens(0)
    for direction in examples(model):
        frame = Frame(vocabulary.text_start(direction.target), "", "", [])
        prefix, before, after, suffix = vocabulary.frame(direction) if vocabulary.prompt else frame
        rows[direction] = {
            "PREFIX": [tokens[i] for i in prefix],
            "BEFORE": before,
            "AFTER": after,
            "SUFFIX": [tokens[i] for i in suffix],
        }
    options = search.for_ctranslate2(decode)
    del options["max_input_length"]
    known = {"SEARCH": options, "ENDS": [vocabulary.ends[1], *vocabulary.closing(False)]}
    limit = search.limit(decode, unlisted=1, more=0).replace("source", "tokenizer.tokenize(text)")
    goes_on = vocabulary.closing(not decode.verbatim) != vocabulary.closing(False)
    program = program.replace("$LIMIT", limit).replace("$LINE", r'.split("\n")[0]' * goes_on)
    program = program.replace("$FUNCTION", "translate" if vocabulary.prompt else "generate")
    return _page(model, library, program, known, _ON_PROMPTS, rows)


def _page(
    model: TrainedModel,
    library: str,
    program: str,
    known: dict[str, Any],
    legend: str,
    rows: dict[Direction, dict[str, Any]],
) -> str:
    """The program gets the constants that it names, with the values of the first row."""
    first, words = next(iter(rows.values())), set(re.findall(r"\w+", program))
    known = first | known | {"LENGTH_PENALTY": model.config.decode.length_penalty}
    constants = [f"{name} = {_literal(value)}\n" for name, value in known.items() if name in words]
    imports, body = program.split("\n\n", 1)
    program = f"{imports}\n\n{''.join(constants)}\n{body}"
    table = [["Direction", *(f"`{name}`" for name in first)], ["---"] * (1 + len(first))]
    for direction, row in rows.items():
        table.append([str(direction), *(f"`{x!r}`".replace("|", r"\|") for x in row.values())])
    text = _HEADING.format(library=library, program=program, advice=_advice(model), legend=legend)
    return text + "".join(f"| {' | '.join(cells)} |\n" for cells in table)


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
    if model.config.translates:
        paragraphs.append(_ON_SENTENCES)
    return "\n\n".join(paragraphs)


def _literal(value: object) -> str:
    if not isinstance(value, dict):
        return repr(value)
    entries = "".join(f"    {key}={own!r},\n" for key, own in value.items())
    return f"dict(\n{entries})"
