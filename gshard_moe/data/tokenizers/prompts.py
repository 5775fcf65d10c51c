"""How a public model, or one without an encoder, is told which languages to translate between."""

import dataclasses
import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any, Literal, Self

from gshard_moe.config import Direction
from gshard_moe.config.data import PLAIN_PROMPT, PROMPT_FIELD
from gshard_moe.data.languages import REGIONAL_CODES, closest, english_name, is_language
from gshard_moe.errors import UserError, suggest

CONFIG_KEY, TEMPLATE_KEY = "gshard_moe_prompts", "gshard_moe_template"  # in an export's config.json

# The tokens that name a language: those of NLLB, M2M-100, MADLAD-400 and OPUS-MT.
_TOKENS: tuple[tuple[Literal["forced", "tag"], str, str], ...] = (
    ("forced", "{}", r"[a-z]{3}_[A-Z][a-z]{3}"),
    ("forced", "__{}__", r"[a-z]{2,3}"),
    ("tag", "<2{}>", r"[a-z]{2,3}([-_]\w+)*"),
    ("tag", ">>{}<<", r"\w+"),
)


@dataclasses.dataclass(frozen=True)
class Prompts:
    """A model's way to name languages, in its own codes. If it lists none, any is accepted.

    Attributes:
      style: `sentence` and `tag` put that before the source. `forced` puts the source language's
        token there, and forces the target language's token to start the output. `template` leaves
        it all to `data.prompt`.
      pattern: makes a token of a code.
      untagged: the language of a model that was made to write only one, and needs no tag for it.
      sentences: the prompt of each direction, if the model's config spells it out. A model with
        tags lists its regional codes here, such as pob for pt-BR. A stored run without them was
        trained with the general code, por, and keeps using it.
      tag_starts: the tag is also the decoder's first input, as in our own vocabularies.
    """

    style: Literal["sentence", "tag", "forced", "template"]
    pattern: str = ""
    sources: Sequence[str] = ()
    targets: Sequence[str] = ()
    untagged: str | None = None
    sentences: Mapping[str, str] = dataclasses.field(default_factory=dict)
    tag_starts: bool = False

    @classmethod
    def find(
        cls, architecture: str, tokens: Collection[str], config: Mapping[str, Any]
    ) -> "Prompts":
        """Infers the style from the source's tokens and the model's and tokenizer's configs."""
        named = [config.get(f"{side}_lang") or "" for side in ("source", "target")]
        source, target = ([code] if is_language(code) and code != "mul" else [] for code in named)
        for style, pattern, code in _TOKENS:
            token = re.compile(re.escape(pattern).replace(r"\{\}", f"({code})"))
            codes = [match[1] for match in map(token.fullmatch, tokens) if match]
            if codes and (style == "forced") == (architecture == "m2m"):
                sources = codes if style == "forced" else source
                regional = {own: REGIONAL_CODES[own] for own in codes if own in REGIONAL_CODES}
                return cls(style, pattern, sources, codes, sentences=regional)
        if architecture != "t5":
            return cls("tag", ">>{}<<", source, target, min(target, default=None))
        sentences = {
            f"{match[1]}-{match[2]}": str(task["prefix"])
            for name, task in (config.get("task_specific_params") or {}).items()
            if (match := re.fullmatch(r"translation_(\w+)_to_(\w+)", name)) and "prefix" in task
        }
        directions = list(map(Direction.parse, sentences))
        sources, targets = (sorted({d[side] for d in directions}) for side in (0, 1))
        return cls("sentence", "", sources, targets, sentences=sentences)

    def directions(self) -> list[Direction]:
        """The directions that the model says it knows. Empty if it lists only languages."""
        if self.style == "sentence":
            return list(map(Direction.parse, self.sentences))
        if len(self.sources) == 1 and self.untagged and self.untagged not in self.sources:
            return [Direction(self.sources[0], self.untagged)]
        return []

    def token(self, code: str) -> str:
        return self.pattern.replace("{}", code)

    def source_code(self, language: str) -> str:
        return self._code(language, self.sources, writes=False)

    def target_code(self, language: str) -> str:
        return self._code(language, self.targets, writes=True)

    def source_prefix(self, direction: Direction) -> str:
        """The text before each source: a sentence, a token or nothing."""
        target = self.target_code(direction.target)
        if self.style == "tag":
            return self.token(target) if self.targets and target != self.untagged else ""
        source = self.source_code(direction.source)
        if self.style == "forced":
            return self.token(source)
        usual = f"translate {_name(source)} to {_name(target)}: "
        return self.sentences.get(f"{source}-{target}", usual)

    def forced_token(self, target: str) -> str | None:
        return self.token(self.target_code(target)) if self.style == "forced" else None

    def tokens(self) -> list[str]:
        """All the tokens that name a language."""
        codes = [code for code in self.targets if code != self.untagged]
        return list(map(self.token, codes)) if self.pattern else []

    def extended(self, directions: Collection[Direction]) -> Self:
        """Adds the languages of `directions`. A model that listed none now lists these."""
        sources, targets = ({direction[side] for direction in directions} for side in (0, 1))
        if self.style == "template" and not self.pattern:  # an LLM goes on knowing the others
            return self
        if self.style == "forced":
            codes = self._with(self.targets, sources | targets, writes=True)
            return dataclasses.replace(self, sources=codes, targets=codes)
        is_first = self.style == "tag" and not self.targets and len(targets) == 1
        return dataclasses.replace(
            self,
            sources=self.sources and self._with(self.sources, sources, writes=False),
            targets=self._with(self.targets, targets, writes=True),
            untagged=min(targets) if is_first else self.untagged,
        )

    def _code(self, language: str, codes: Sequence[str], writes: bool) -> str:
        if not codes:
            return language
        if found := self._closest(language, codes, writes):
            return found
        raise UserError(
            f"This model does not {'write' if writes else 'translate from'} '{language}'. "
            f"{suggest(language, codes)} Fine-tuning with --init_from can add a language."
        )

    def _with(self, codes: Sequence[str], languages: Iterable[str], writes: bool) -> list[str]:
        """`codes` and those of new `languages`.

        If two languages would share a code, as pt and pt-BR might, one gets its own.
        """
        codes, taken = list(codes), set()
        for language in sorted(languages, key=lambda name: (name not in codes, name)):
            code = self._closest(language, codes, writes)
            if code is None or code in taken:
                codes.append(code := language)
            taken.add(code)
        return codes

    def _closest(self, language: str, codes: Sequence[str], writes: bool) -> str | None:
        unused = REGIONAL_CODES.keys() - {language, *self.sentences}
        usable = [code for code in codes if code not in unused]
        return closest(language, usable, writes=writes) or closest(language, codes, writes=writes)


def around_source(prompt: str, direction: Direction) -> tuple[str, str]:
    """The text before the source and that after it. Spaces at the end belong to the target."""
    languages = {"source_lang": direction.source, "target_lang": direction.target}
    before, after = (
        PROMPT_FIELD.sub(lambda field: _name(languages[field[1]]), part)
        for part in prompt.rstrip(" ").split(PLAIN_PROMPT)
    )
    return before, after


def _name(code: str) -> str:
    return f"{english_name(code)} ({code})" if re.search("[-_]", code) else english_name(code)
