"""All that a run reads, found and checked before it writes anything."""

import logging
from typing import Any, NamedTuple

from gshard_moe.cluster.processes import leader_first, on_leader, require_same
from gshard_moe.config import Config, Direction
from gshard_moe.data.audit.summary import audit
from gshard_moe.data.batching.batches import TrainingRows
from gshard_moe.data.corpus.bitext import Bitext
from gshard_moe.data.corpus.finding import held_out_corpus, training_corpus
from gshard_moe.data.corpus.mixture import Corpus
from gshard_moe.data.corpus.record import source_records
from gshard_moe.data.tokenizers.vocabulary import Vocabulary, build_vocabulary, load_pieces
from gshard_moe.errors import UserError
from gshard_moe.evaluation.held_out import HeldOut
from gshard_moe.runs.folder import RunFolder
from gshard_moe.training.languages import with_languages
from gshard_moe.training.parent_dev import parent_dev

log = logging.getLogger(__name__)

_MOST_WARNINGS = 20


class Texts(NamedTuple):
    corpus: Corpus
    held_out: dict[str, list[Bitext]]
    dev: HeldOut | None  # what is scored during training
    parent_dev: HeldOut | None = None  # scored as well


class Inputs(NamedTuple):
    config: Config  # with the languages that its router sees
    sizes: dict[Direction, int]
    vocabulary: Vocabulary
    rows: TrainingRows
    dev: HeldOut | None
    sources: list[dict[str, Any]]  # as the run's history has them
    parent_dev: HeldOut | None


def find_inputs(
    config: Config, run: RunFolder, given: Vocabulary | None
) -> tuple[Config, Vocabulary, Texts]:
    """As much as the model's sizes depend on."""
    require_same_config(config)
    texts = leader_first(lambda: find_texts(config))  # finds every mistake before the long work
    if config.train.eval_every and on_leader(run.is_fine_tuned):
        texts = _with_parent_dev(config, texts, leader_first(lambda: parent_dev(run)))
    config = with_languages(config, texts.corpus.sizes)

    def vocabulary_files() -> dict[str, str]:
        if run.started():
            _check_same_vocabulary(config, run, found := Vocabulary.load(run.path), texts.corpus)
        else:
            found = given or build_vocabulary(config.data, texts.corpus)
        return {name: content.hex() for name, content in found.files().items()}

    files = on_leader(vocabulary_files)
    vocabulary = Vocabulary.from_files(lambda name: bytes.fromhex(files[name]), run.path)
    return config, vocabulary, texts


def require_same_config(config: Config) -> None:
    """In all processes. Each host may have the text at a path of its own."""
    paths = {"train": True, "dev": True, "test": True, "vocab": {"model", "target_model"}}
    require_same("config", config.model_dump(mode="json", exclude={"data": paths}))  # type: ignore[arg-type]


def prepare_inputs(config: Config, vocabulary: Vocabulary, texts: Texts) -> Inputs:
    inputs = leader_first(lambda: _prepare(config, vocabulary, texts))
    dev = inputs.dev and list(inputs.dev.lines.values())
    require_same("text", [[part.digest for part in inputs.rows.parts], dev])
    return inputs


def find_texts(config: Config) -> Texts:
    data, train = config.data, config.train
    corpus = training_corpus(data)
    sizes = corpus.sizes
    held_out = {split: held_out_corpus(data, split, sizes) for split in ("dev", "test")}
    dev = None
    if held_out["dev"] and 0 < train.eval_every <= train.steps:
        dev = HeldOut(held_out["dev"], config.eval, train.eval_sentences)
    if train.patience and not (held_out["dev"] and train.eval_every):
        raise UserError(
            "train.patience counts validations, and this run has none. Set data.dev and "
            "train.eval_every, or set train.patience to null."
        )
    return Texts(corpus, held_out, dev)


def _with_parent_dev(config: Config, texts: Texts, corpus: list[Bitext]) -> Texts:
    """Fine-tuning is scored however short it is. The parent's set stands in for a missing one."""
    own, parent = (
        HeldOut(bitexts, config.eval, config.train.eval_sentences) if bitexts else None
        for bitexts in (texts.held_out["dev"], corpus)
    )
    require_same("text", parent and list(parent.lines.values()))
    if own and parent and own.lines != parent.lines:
        return texts._replace(dev=own, parent_dev=parent)
    if parent and not own:
        log.info("This run has no data.dev, so its dev scores are on its parent's dev set.")
    return texts._replace(dev=own or parent)


def _prepare(config: Config, vocabulary: Vocabulary, texts: Texts) -> Inputs:
    corpus, held_out, dev, parent = texts
    rows = TrainingRows(config.data, corpus, vocabulary, config.seed, config.model.routing)
    summary = audit(config.data, config.train.steps, corpus, rows.parts, held_out)
    for text in summary["notes"]:
        log.info("%s", text)
    warnings = summary["warnings"]
    for text in warnings[:_MOST_WARNINGS]:
        log.warning("%s", text)
    if warnings[_MOST_WARNINGS:]:
        log.warning("`gshard-moe check` shows %d more findings.", len(warnings) - _MOST_WARNINGS)
    sources = [
        record
        for split, bitexts in {"train": list(corpus), **held_out}.items()
        for record in source_records(split, getattr(config.data, split), bitexts)
    ]
    return Inputs(config, corpus.sizes, vocabulary, rows, dev, sources, parent)


def _check_same_vocabulary(
    config: Config, run: RunFolder, stored: Vocabulary, corpus: Corpus
) -> None:
    """A resumed run keeps its vocabulary, so that must serve the config."""
    old, new = run.config().data.vocab, config.data.vocab
    wider, _ = stored.extended(corpus)
    lacking = {*wider.target_languages, *wider.tags} - {*stored.target_languages, *stored.tags}
    problems = [f"it has no tag for '{name}'" for name in sorted(lacking)]
    if not lacking and wider.digest != stored.digest:
        problems.append("it does not know all the source languages")
    if config.data.normalize not in (None, stored.normalizes):
        problems.append(f"it began with data.normalize={str(stored.normalizes).lower()}")
    for pieces, before, given in (
        (stored.source, old.model, new.model),
        (stored.target, old.target_model, new.target_model),
    ):
        if given and given != before and load_pieces(given, config.data).digest != pieces.digest:
            problems.append(f"its SentencePiece model is not {given}")
    if problems:
        raise UserError(
            f"{run.path} holds a different model: {'; '.join(problems)}. "
            "Train in another --workdir, where --init_from can take over these weights."
        )
