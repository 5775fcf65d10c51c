"""Text from a language model."""

import logging
from collections.abc import Sequence
from typing import Any, Self

from gshard_moe.config import DecodeConfig, Direction
from gshard_moe.data.files.lines import one_line
from gshard_moe.data.tokenizers.imported import ImportedVocabulary
from gshard_moe.decoding.engine import Engine
from gshard_moe.decoding.slots import Request
from gshard_moe.errors import UserError
from gshard_moe.runs.model import TrainedModel
from gshard_moe.sharding.mesh import MeshSizes
from gshard_moe.storage.paths import PathName

log = logging.getLogger(__name__)


class Generator:
    """A trained language model that continues text.

    >>> Generator.load("runs/tiny_lm").generate("Monday,", samples=3, top_p=0.9)
    """

    def __init__(self, model: TrainedModel) -> None:
        is_llm = isinstance(model.vocabulary, ImportedVocabulary)
        if model.config.model.encoder_layers or (model.config.translates and not is_llm):
            raise UserError("This run holds a translation model. Use `translate`.")
        self.model, self._vocabulary = model, model.vocabulary.with_prompt(None)
        self._engine = Engine(model, translates=False)

    @classmethod
    def load(
        cls,
        workdir: PathName,
        step: str | int = "latest",
        *,
        mesh: MeshSizes = None,
        overrides: Sequence[str] = (),
    ) -> Self:
        """Takes the arguments of `Translator.load`."""
        return cls(TrainedModel.load(workdir, step, mesh, overrides=overrides))

    def generate(
        self, prompt: str = "", *, samples: int = 1, lang: str | None = None, **options: Any
    ) -> list[str]:
        """Sampled lines that start with `prompt`, and add up to `max_length` tokens or fill a row.

        `options` override keys of the config's `decode`, such as `temperature`, `top_p`, `seed`
        and `max_length`.
        """
        decode = self.model.config.decode.updated(**options).updated(mbr=None)
        if not decode.samples:
            decode = decode.updated(temperature=1.0)
        if samples < 1:
            raise UserError(f"samples counts from 1; got {samples}.")
        if any("\ud800" <= character <= "\udfff" for character in prompt):
            raise UserError("The prompt is not valid text. Give it in UTF-8.")
        vocabulary, longest = self._vocabulary, self.model.config.data.row_length
        language = vocabulary.choose_language(lang, "lang")
        *ids, _ = vocabulary.encode_target([one_line(prompt)])[0]
        if len(ids) >= longest:
            raise UserError(
                f"The prompt has {len(ids)} tokens, and this model was trained on up to {longest}. "
                "Shorten it."
            )
        start = vocabulary.text_start(language) if ids else [vocabulary.start(language)]
        read, given = _split([*start, *ids], decode)
        limit = len(given) + min(longest - len(ids), decode.max_length or longest)
        requests = [Request(read, Direction("", language), given, (i, 0)) for i in range(samples)]
        outputs = [output for [output] in self._engine(requests, decode.updated(max_length=limit))]
        if stopped := sum(output.is_cut for output in outputs):
            log.warning("%d of %d samples stopped at the length limit.", stopped, samples)
        return [vocabulary.decode_target([*read[len(start) :], *x.ids]) for x in outputs]


def _split(prompt: list[int], decode: DecodeConfig) -> tuple[list[int], list[int]]:
    """What is read in one pass, and what the search is given, as rules on repeats see only that."""
    if decode.no_repeat_ngram or decode.repetition_penalty != 1:
        return prompt[:1], prompt[1:]
    return prompt, []
