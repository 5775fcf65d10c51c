"""A public model as a run folder."""

import logging
import os
import re
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import pydantic
from etils import epath

from gshard_moe.cluster.processes import leader_first
from gshard_moe.config import Config, Direction
from gshard_moe.config.loading import load_over
from gshard_moe.config.model import KEYED_SWITCHES
from gshard_moe.config.run import PROMPT
from gshard_moe.config.section import as_list
from gshard_moe.convert.chat_template import default_prompt
from gshard_moe.convert.families import FAMILIES
from gshard_moe.convert.families.family import Names, Settings, Tree
from gshard_moe.convert.model_files import ModelFiles
from gshard_moe.convert.tensors import Tensors
from gshard_moe.convert.weight_names import Link, links
from gshard_moe.data.tokenizers import tokenizer_files
from gshard_moe.data.tokenizers.imported import Ids, ImportedVocabulary
from gshard_moe.data.tokenizers.json_tokenizer import JsonTokenizer
from gshard_moe.data.tokenizers.prompts import CONFIG_KEY, TEMPLATE_KEY, Prompts
from gshard_moe.data.tokenizers.tokenizer_files import TokenizerFiles
from gshard_moe.errors import UserError, first_few
from gshard_moe.layers.weights import summed_axis
from gshard_moe.runs.checkpoints import Piece, write_in_pieces
from gshard_moe.runs.claiming import claiming, new_run
from gshard_moe.runs.model import TrainedModel
from gshard_moe.storage.paths import PathName

log = logging.getLogger(__name__)

# How an imported model is fine-tuned, unless the user says otherwise.
_TRAINING = (
    "model.routing.capacity_factor=2",  # its routers were not balanced on the new text
    "data.row_length=256",
    "data.batch_rows=32",
    "train.optimizer.learning_rate=0.0001",
)
_TRAINING_LLM = (
    "model.routing={capacity_factor: null, second_expert: all}",  # as they were trained
    "data={row_length: 512, batch_rows: 16}",
    "decode.beam_size=1",
)
_BODY = "model."  # what the names lack in a model that was saved without its output layer
_FREE_KEYS = ("dropout", "routing")  # of those that the checkpoint gives


def import_model(source: PathName, output: PathName, *, overrides: Sequence[str] = ()) -> None:
    """Writes a model of the T5, M2M, Marian, Llama or Qwen3 family to the new run folder `output`.

    `source` is a folder as Transformers saves it, or a name on the Hugging Face Hub.
    """
    with claiming(output) as path:
        public = leader_first(lambda: _PublicModel(ModelFiles(os.fspath(source))))
        _write(public, public.config(overrides), path)


def _write(public: "_PublicModel", config: Config, path: epath.Path) -> None:
    directions = dict.fromkeys(map(Direction.parse, config.data.directions), 0)
    model = TrainedModel(config, public.vocabulary, directions, None)
    vocabulary, sizes, shapes = model.vocabulary, model.sizes, model.shapes
    own = [
        link._replace(theirs=public.tables.get(link.ours, link.theirs))
        for link in links(public.names, config.model, sizes, shapes)
    ]
    public.check(own)
    matrices = {link.ours for link in own if summed_axis(link.ours.split(".")) is not None}
    is_rounded = (
        public.tensors.is_bfloat16(x.theirs) and x.scale == 1 for x in own if x.ours in matrices
    )
    precision = "bfloat16" if all(is_rounded) else "float32"

    def parts() -> Iterator[Piece]:
        for done, link in enumerate(own, 1):
            tensor = public.tensors.read(link.theirs)
            if not np.isfinite(tensor).all():
                raise UserError(f"The tensor {link.theirs} has values that are not finite.")
            values = link.to_ours(tensor, shapes[link.ours])
            dtype = precision if link.ours in matrices else "float32"
            yield link.ours, link.place, values.astype(dtype, copy=False)
            log.info("Converting tensors", extra={"progress": (done, len(own))})

    origin = {"command": "import", "source": public.files.name, "revision": public.files.revision}
    with new_run(path, config, vocabulary, directions, origin, precision) as checkpoints:
        write_in_pieces(checkpoints, vocabulary.digest, shapes, parts(), precision)


class _PublicModel:
    def __init__(self, files: ModelFiles) -> None:
        self.files = files
        self._settings = settings = Settings(files.json("config.json"))
        kind = settings["model_type"]
        known = {kind: name for name, family in FAMILIES.items() for kind in family.model_types}
        if not isinstance(kind, str) or kind not in known:
            raise UserError(
                f"{files.name} has the unknown architecture '{kind}'. The model types that can be "
                f"imported are {', '.join(known)}."
            )
        family = FAMILIES[known[kind]]
        self._model = {"architecture": known[kind], **family.read(settings)}
        self.names = family.names(kind, Config.checked({"model": self._model}).model)
        names = (name for name in tokenizer_files.NAMES if name in files)
        tokenizer = TokenizerFiles({name: files.path(name).read_bytes() for name in names})
        self.tensors = Tensors(files)
        is_bare = not any(name.startswith(_BODY) for name in self.tensors.shapes)
        if is_bare and self.names.layer.startswith(_BODY):  # as NLLB-MoE was published
            self.tensors.add_prefix(_BODY)
        is_tied = settings.get("tie_word_embeddings", True)
        self.tables = _tables(self.names, self.tensors, is_tied)
        if is_tied and family.stale_output:  # the other families' configs are the less reliable
            self.tables.pop("embedding.output", None)
        self._model["tie_output"] = "embedding.output" not in self.tables
        self._is_llm = self._model.get("encoder_layers") == 0
        if self._is_llm and not isinstance(tokenizer.source, JsonTokenizer):
            raise UserError(f"{files.name} lacks the file tokenizer.json.")
        self.vocabulary = ImportedVocabulary.of(
            tokenizer, self._prompts(tokenizer), self._ids(tokenizer)
        )

    def config(self, overrides: Sequence[str]) -> Config:
        source_rows, target_rows = self.vocabulary.sizes
        vocab = {"size": source_rows, "target_size": target_rows}
        directions = list(map(str, self.vocabulary.prompts.directions()))
        tree = {"model": self._model, "data": {"directions": directions, "vocab": vocab}}
        training = [*_TRAINING]
        if self._is_llm:
            training += _TRAINING_LLM
            # So that `resize` gives it experts in every layer, as Mixtral has them.
            tree["model"] = {"moe_every": 1} | self._model
        plain = load_over(tree, None, training)
        config = load_over(plain.model_dump(), None, overrides)
        if self._is_llm and not config.is_chosen(PROMPT):
            config = config.with_values({PROMPT: self._prompt()})
        fixed = [f"model.{key}" for key in self._model if key not in _FREE_KEYS]
        before, after = dict(plain.leaves()), dict(config.leaves())
        fixed += [f"model.{key}" for key in KEYED_SWITCHES]
        for key in [*fixed, *(key for key in before if key.startswith("data.vocab."))]:
            if before[key] != after[key]:
                raise UserError(f"{key} is {before[key]} in {self.files.name}, and cannot be set.")
        if reason := next(FAMILIES[config.model.architecture].misfits(config.model), None):
            raise UserError(f"The checkpoint does not fit these settings: {reason}.")
        return config

    def check(self, own: Sequence[Link]) -> None:
        """Every weight needs its tensor, in its shape, and every tensor a weight."""
        shapes, names = self.tensors.shapes, self.names
        if missing := [link.theirs for link in own if link.theirs not in shapes]:
            raise UserError(f"{self.files.name} lacks the {_listed(missing)}.")
        used = {link.theirs for link in own} | set(_table_names(names))
        if surplus := [n for n in shapes if n not in used and not re.fullmatch(names.ignored, n)]:
            raise UserError(
                f"{self.files.name} has the surplus {_listed(surplus)}, for which the model in "
                "its config.json has no place."
            )
        for link in own:
            if shapes[link.theirs] != link.shape:
                raise UserError(
                    f"The tensor {link.theirs} has the shape {list(shapes[link.theirs])}, and "
                    f"config.json makes it {list(link.shape)}."
                )

    def _prompt(self) -> str | None:
        if TEMPLATE_KEY in self._settings:  # our own export
            return _checked(str | None, self._settings[TEMPLATE_KEY])
        return default_prompt(self.vocabulary.tokenizer)

    def _prompts(self, tokenizer: TokenizerFiles) -> Prompts:
        if CONFIG_KEY in self._settings:  # our own export
            return _checked(Prompts, self._settings[CONFIG_KEY])
        if self._is_llm:
            return Prompts("template")
        tokens = list(map(tokenizer.source.piece, range(tokenizer.source.size)))
        return Prompts.find(self._model["architecture"], tokens, self._settings | tokenizer.config)

    def _ids(self, tokenizer: TokenizerFiles) -> Ids:
        name = "generation_config.json"
        extra = self.files.json(name) if name in self.files else {}
        settings = Settings(self._settings | {k: v for k, v in extra.items() if v is not None})
        rows, target_rows = settings["vocab_size"], None
        if "source_embedding.table" in self.tables:
            target_rows = settings.get("decoder_vocab_size") or rows
        values = {
            "rows": rows,
            "target_rows": target_rows,
            **(_marks_of_llm(settings, tokenizer) if self._is_llm else _marks(settings)),
            "banned": [ids[0] for ids in settings.get("bad_words_ids") or () if len(ids) == 1],
        }
        ids = _checked(Ids, values)
        for side, size in (tokenizer.source, rows), (tokenizer.target, target_rows or rows):
            if side.size > size:
                raise UserError(f"The tokenizer has {side.size:,} ids, but the model {size:,}.")
        marks = ids.start, ids.end, *ids.banned, *ids.other_ends
        if not all(0 <= i < (target_rows or rows) for i in marks):
            raise UserError("config.json has the id of a token that is not in the vocabulary.")
        return ids


def _marks(settings: Settings) -> Tree:
    start, pad = settings.get("decoder_start_token_id"), settings["pad_token_id"]
    end = settings["eos_token_id"]
    end = end[0] if isinstance(end, list) and len(end) == 1 else end
    return {"start": pad if start is None else start, "end": end, "pad": pad}


def _marks_of_llm(settings: Settings, tokenizer: TokenizerFiles) -> Tree:
    """Of several ends, the tokenizer's is the one that closes a chat's turn."""
    own = tokenizer.source
    assert isinstance(own, JsonTokenizer)
    ids: dict[Any, int] = {own.piece(i): i for i in own.textless()}
    ends = list(as_list(settings.get("eos_token_id")))
    end = ids.get(tokenizer.token("eos_token"), ends[0] if ends else None)
    start = own.start()
    if tokenizer.config.get("add_bos_token"):
        start = ids.get(tokenizer.token("bos_token"), start)
    pad, listed = settings.get("pad_token_id"), settings.get("bos_token_id")
    return {
        "start": next((i for i in (start, listed) if i is not None), end),
        "starts_text": start is not None,
        "end": end,
        "other_ends": [i for i in ends if i != end],
        "pad": end if pad is None else pad,
    }


def _tables(names: Names, tensors: Tensors, is_tied: bool) -> dict[str, str]:
    """The tensor for each of our tables. A checkpoint may store a tied one under several names."""
    shared, source, target, output = _table_names(names)

    def first(*choices: str) -> str:
        return next((name for name in choices if name in tensors.shapes), shared)

    def differ(one: str, other: str) -> bool:
        return one != other and not np.array_equal(tensors.read(one), tensors.read(other))

    tied_output = [output] * is_tied
    source = first(source, shared, target, *tied_output)
    target = first(target, shared, *tied_output, source)
    tables = {"embedding.table": target}
    if target not in tensors.shapes or source not in tensors.shapes:
        return tables
    if differ(source, target):
        tables["source_embedding.table"] = source
    if differ(target, output) if output in tensors.shapes else not is_tied:
        tables["embedding.output"] = output
    return tables


def _table_names(names: Names) -> list[str]:
    own = "source_embedding.table", "embedding.table", "embedding.output"
    return [names.shared, *(names.whole[name] for name in own)]


def _checked(kind: Any, values: Tree) -> Any:
    try:
        return pydantic.TypeAdapter(kind).validate_python(values)
    except pydantic.ValidationError as error:
        problem = error.errors()[0]
        raise UserError(f"config.json has a bad value: {problem['input']!r}.") from None


def _listed(names: Sequence[str]) -> str:
    return f"tensor {first_few(names, 1)}"
