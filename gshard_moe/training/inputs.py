"""All that a run reads, found and checked before it writes anything, and its batches."""

import logging
from collections.abc import Collection, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from gshard_moe.audit.summary import audit, repetition
from gshard_moe.cluster.processes import leader_first, on_leader, require_same
from gshard_moe.config import Config, Direction
from gshard_moe.data.batching.batches import Batch
from gshard_moe.data.corpus.bitext import Bitext
from gshard_moe.data.corpus.mixture import Corpus
from gshard_moe.data.corpus.source_report import source_records
from gshard_moe.data.files.download import cached_only
from gshard_moe.data.prepared.folder import HELD_OUT, Prepared, held_out_text
from gshard_moe.data.prepared.stream import TrainingRows
from gshard_moe.data.tokenizers import imported
from gshard_moe.data.tokenizers.vocabulary import Vocabulary, load_pieces
from gshard_moe.data.workers import Workspace
from gshard_moe.errors import RunError, UserError
from gshard_moe.evaluation.held_out import HeldOut
from gshard_moe.preparation.rows import new_vocabulary, open_corpus, with_rows
from gshard_moe.routing.stacks import routed_by, uses_languages
from gshard_moe.runs.record import Record
from gshard_moe.training.step import Arrays, TrainStep

log = logging.getLogger(__name__)

_MOST_WARNINGS = 20


class Texts(NamedTuple):
    corpus: Corpus | Prepared
    held_out: dict[str, list[Bitext]]
    scored: dict[str, HeldOut]  # during training: `dev`, and `parent_dev` after fine-tuning
    sources: list[dict[str, Any]]  # as the run's history has them


def find_texts(config: Config, space: Workspace | None = None) -> Texts:
    """Finds every mistake in them before the long work."""
    data, train = config.data, config.train
    corpus = open_corpus(data, space)
    held_out = {split: held_out_text(data, split, corpus.sizes) for split in HELD_OUT}
    scored = {}
    if held_out["dev"] and 0 < train.eval_every <= train.most_steps:
        scored["dev"] = HeldOut(held_out["dev"], config.eval, train.eval_sentences)
    if train.patience and not (held_out["dev"] and train.eval_every):
        raise UserError(
            "train.patience counts validations, and this run has none. Set data.dev and "
            "train.eval_every, or set train.patience to null."
        )
    sources = source_records("train", data.train, corpus)
    for split, bitexts in held_out.items():
        sources += source_records(split, getattr(data, split), bitexts)
    return Texts(corpus, held_out, scored, sources)


def with_parent_dev(config: Config, texts: Texts, record: Record) -> Texts:
    """Fine-tuning is scored however short it is. The parent's set stands in for a missing one."""
    own, parent = (
        HeldOut(bitexts, config.eval, config.train.eval_sentences) if bitexts else None
        for bitexts in (texts.held_out["dev"], leader_first(lambda: _parent_dev(record)))
    )
    if parent and not own:
        log.info("This run has no data.dev, so its dev scores are on its parent's dev set.")
    is_other = own and parent and own.lines != parent.lines
    sets = {"dev": own or parent, "parent_dev": parent if is_other else None}
    return texts._replace(scored={name: found for name, found in sets.items() if found})


def find_vocabulary(
    config: Config, corpus: Corpus | Prepared, record: Record | None, given: Vocabulary | None
) -> Vocabulary:
    """The leader's, as another machine might not train quite the same one."""

    def files() -> dict[str, str]:
        if record:
            _require_serving_vocabulary(config, record, corpus)
        found = record.vocabulary if record else given or new_vocabulary(corpus)
        return imported.as_json(found.with_prompt(config.data.prompt))

    return imported.from_json(on_leader(files))


def prepare_rows(config: Config, vocabulary: Vocabulary, texts: Texts) -> Prepared:
    """Tokenises the corpus, and warns of what looks wrong with it."""

    def prepare() -> Prepared:
        corpus = with_rows(texts.corpus, vocabulary, texts.held_out)
        summary = audit(corpus, config.train)
        _report_skipped(corpus)
        for text in summary["notes"]:
            log.info("%s", text)
        warnings = [*_language_warnings(config, corpus.sizes), *summary["warnings"]]
        for text in warnings[:_MOST_WARNINGS]:
            log.warning("%s", text)
        if more := warnings[_MOST_WARNINGS:]:
            log.warning("`gshard-moe check` shows %d more findings.", len(more))
        return corpus

    corpus = leader_first(prepare)
    scored = [list(own.lines.values()) for own in texts.scored.values()]
    require_same("text", [[bitext.shards for bitext in corpus], scored])
    return corpus


def warn_of_repetition(corpus: Prepared, steps: int) -> None:
    for text in repetition(corpus, steps):
        log.warning("%s", text, extra={"topic": "repetition"})


def rows_before(step: int, starts: Sequence[tuple[int, int, int]]) -> int:
    """The rows that precede a step. Each start has its step, rows and batch size, in order."""
    first, rows, batch_rows = next(start for start in reversed(starts) if start[0] < step)
    return rows + (step - 1 - first) * batch_rows


def feed(rows: TrainingRows, program: TrainStep, seen: int, steps: int) -> Iterator[Arrays]:
    """The next `steps` batches after `seen` rows. Each process loads only its devices' rows."""
    shape, sharding = program.batch_shape.shape, program.batch_shape.sharding
    held_B = np.zeros(shape[1], bool)
    for index in sharding.addressable_devices_indices_map(shape).values():
        held_B[index[1]] = True

    def on_devices(batch: Batch) -> Arrays:
        return {
            name: jax.make_array_from_process_local_data(sharding, array, shape)
            for name, array in batch.items()
        }

    return rows.batches(program.row_AB[:, held_B], seen, steps, on_devices)


def _report_skipped(corpus: Prepared) -> None:
    def total(kind: str) -> str:
        return f"{sum(bitext.findings.counts[kind] for bitext in corpus):,}"

    log.info(
        "Corpus: %s %s; skipped %s empty and %s longer than data.row_length (%d)",
        *(total("pairs"), "pairs" if corpus.translates else "lines"),
        *(total("empty"), total("too_long"), corpus.config.row_length),
    )


def _parent_dev(record: Record) -> list[Bitext]:
    """The dev set of the nearest ancestor that has one. Empty unless its text is at hand."""
    ancestors = [starts[-1].config.data for starts in record.lineage()][1:]
    if not (data := next((own for own in ancestors if own.dev), None)):
        return []
    try:
        with cached_only():  # this user may never have named the URL
            return held_out_text(data, "dev", record.directions)
    except (UserError, RunError) as error:
        log.info("The parent's dev set is not at hand, and will not be scored: %s", error)
        return []


def _require_serving_vocabulary(config: Config, record: Record, corpus: Corpus | Prepared) -> None:
    """A resumed run keeps its vocabulary, so that must serve the config."""
    stored, old, new = record.vocabulary, record.config.data.vocab, config.data.vocab
    wider, _ = stored.extended(corpus)
    lacking = {*wider.target_languages, *wider.tags} - {*stored.target_languages, *stored.tags}
    problems = [f"it has no tag for '{name}'" for name in sorted(lacking)]
    if not lacking and wider.digest != stored.digest:
        problems.append("it does not know all the source languages")
    for pieces, before, given in (
        (stored.source, old.model, new.model),
        (stored.target, old.target_model, new.target_model),
    ):
        if given and given != before and load_pieces(given, config.data).digest != pieces.digest:
            problems.append(f"its SentencePiece model is not {given}")
    if problems:
        raise UserError(
            f"{record.path} holds a different model: {'; '.join(problems)}. "
            "Train in another --workdir, where --init_from can take over these weights."
        )


def _language_warnings(config: Config, directions: Collection[Direction]) -> Iterator[str]:
    if not uses_languages(config.model):
        return
    for stack, by in routed_by(config.model).items():
        tasks = {d.source if by == "source_lang" else d.target for d in directions}
        if by != "token" and len(tasks) == 1:
            yield (
                f"The {stack} routes by {by}, which is always {min(tasks)}, so most of its experts "
                f"are idle. Set model.routing.{stack}_by to something else."
            )
    found = {language for direction in directions for language in direction if language}
    if unlisted := ", ".join(sorted(found - set(config.model.routing.languages))):
        yield f"model.routing.languages lacks {unlisted}, which the router sees as unknown."
