"""All that a run reads, found and checked before it writes anything."""

import logging
from typing import NamedTuple

from gshard_moe.config import Config, Direction
from gshard_moe.data.audit import audit
from gshard_moe.data.batches import TrainingRows
from gshard_moe.data.bitext import Bitext
from gshard_moe.data.corpus import direction_sizes, held_out_corpus, training_corpus
from gshard_moe.data.vocabulary import Vocabulary, build_vocabulary, load_pieces
from gshard_moe.errors import UserError
from gshard_moe.evaluation.held_out import HeldOut
from gshard_moe.runs.folder import RunFolder
from gshard_moe.sharding.processes import leader_first, on_leader, require_same

log = logging.getLogger(__name__)

_MOST_WARNINGS = 20


class Inputs(NamedTuple):
    sizes: dict[Direction, int]
    vocabulary: Vocabulary
    rows: TrainingRows
    dev: HeldOut | None


def prepare_inputs(config: Config, run: RunFolder) -> Inputs:
    paths = {"train": True, "dev": True, "test": True, "vocab": {"model", "target_model"}}
    require_same("config", config.model_dump(mode="json", exclude={"data": paths}))  # type: ignore[arg-type]
    files = on_leader(lambda: {k: v.hex() for k, v in _vocabulary(config, run).files().items()})
    vocabulary = Vocabulary.from_files(lambda name: bytes.fromhex(files[name]), run.path)
    inputs = leader_first(lambda: _prepare(config, vocabulary))
    dev = inputs.dev and list(inputs.dev.lines.values())
    require_same("text", [[part.digest for part in inputs.rows.parts], dev])
    return inputs


def _vocabulary(config: Config, run: RunFolder) -> Vocabulary:
    corpus, _, _ = _texts(config)  # finds every mistake in them before the long work
    if not run.started():
        return build_vocabulary(config.data, corpus)
    _check_same_vocabulary(config, run, vocabulary := Vocabulary.load(run.path), corpus)
    return vocabulary


def _texts(config: Config) -> tuple[list[Bitext], dict[str, list[Bitext]], HeldOut | None]:
    data, train = config.data, config.train
    corpus = training_corpus(data)
    sizes = direction_sizes(corpus)
    held_out = {split: held_out_corpus(data, split, sizes) for split in ("dev", "test")}
    dev = None
    if held_out["dev"] and 0 < train.eval_every <= train.steps:
        dev = HeldOut(held_out["dev"], config.eval, train.eval_sentences)
    return corpus, held_out, dev


def _prepare(config: Config, vocabulary: Vocabulary) -> Inputs:
    corpus, held_out, dev = _texts(config)
    rows = TrainingRows(config.data, corpus, vocabulary, config.seed)
    warnings = audit(config.data, config.train.steps, corpus, rows.parts, held_out)["warnings"]
    for text in warnings[:_MOST_WARNINGS]:
        log.warning("%s", text)
    if warnings[_MOST_WARNINGS:]:
        log.warning("`gshard-moe check` shows %d more findings.", len(warnings) - _MOST_WARNINGS)
    return Inputs(direction_sizes(corpus), vocabulary, rows, dev)


def _check_same_vocabulary(
    config: Config, run: RunFolder, stored: Vocabulary, corpus: list[Bitext]
) -> None:
    """A resumed run keeps its vocabulary, so that must serve the config."""
    old, new = run.config().data.vocab, config.data.vocab
    problems = [
        f"it has no tag for '{name}'"
        for name in sorted(
            ({bitext.direction.target for bitext in corpus} - set(stored.target_languages))
            | ({bitext.tag for bitext in corpus if bitext.tag} - set(stored.tags))
        )
    ]
    for pieces, before, given in (
        (stored.source, old.model, new.model),
        (stored.target, old.target_model, new.target_model),
    ):
        if given and given != before and load_pieces(given, config.data).digest != pieces.digest:
            problems.append(f"its SentencePiece model is not {given}")
    if problems:
        raise UserError(
            f"{run.path} holds a different model: {'; '.join(problems)}. "
            "Train in another --workdir."
        )
