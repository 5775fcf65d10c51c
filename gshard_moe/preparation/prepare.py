"""`prepare` writes a corpus into a folder that training streams from. `check` only audits it."""

import contextlib
import logging
from collections.abc import Iterator
from typing import Any

from gshard_moe.audit.summary import summarize
from gshard_moe.config import Config, DataConfig
from gshard_moe.config.run import require_config
from gshard_moe.data.corpus.discovery import held_out_corpus, training_corpus
from gshard_moe.data.corpus.mixture import Corpus, Mixture
from gshard_moe.data.files.staging import NOTES, STAGED
from gshard_moe.data.prepared.folder import (
    HELD_OUT,
    Prepared,
    require_settings,
    store_at,
    with_prepared,
    write_copies,
)
from gshard_moe.data.prepared.manifest import Manifest, tokenization
from gshard_moe.data.tokenizers import imported
from gshard_moe.data.tokenizers.growth import Change
from gshard_moe.data.tokenizers.vocabulary import Vocabulary
from gshard_moe.data.workers import Workspace, concurrently, workspace
from gshard_moe.errors import UserError
from gshard_moe.preparation.rows import (
    HeldOutTexts,
    grown_vocabulary,
    new_vocabulary,
    open_corpus,
    with_rows,
)
from gshard_moe.runs.claiming import require_outside_runs
from gshard_moe.runs.record import Record
from gshard_moe.runs.resolve import resolve
from gshard_moe.storage import lock
from gshard_moe.storage.objects import SCRATCH, Store
from gshard_moe.storage.paths import PathName, as_path
from gshard_moe.storage.writes import reporting_write_errors

log = logging.getLogger(__name__)

_BEGUN = f"{NOTES}/begun"  # tells a folder without a manifest from a stranger's


def prepare(
    config: Config,
    output: PathName,
    *,
    scheduler: str | None = None,
    init_from: PathName | None = None,
    workdir: PathName | None = None,
) -> dict[str, Any]:
    """Writes the corpus to `output`, for `data.prepared`. Returns what `check` would.

    It keeps what `output` already holds, so the same call resumes after a kill or adds new text.
    `scheduler` is the address of a Dask cluster. The rows are for a new model, for fine-tuning
    that of `init_from`, or for resuming the run in `workdir`.
    """
    require_config(config)
    require_outside_runs(output)
    record = Record.open(workdir) if workdir else None
    config, parent = _with_parent(config, None if record else init_from)
    config = resolve(config, record, None, dtype="float32") if record else config
    data = config.data.updated(prepared=None)
    with _claimed(output) as (store, check_lock), workspace(store, scheduler) as space:
        if earlier := Manifest.find(store):
            require_settings(store, earlier, config, has_vocabulary=bool(parent or record))
            if not record and earlier.parent != (parent and parent.vocabulary.digest):
                raise UserError(f"{store.root} was prepared with another --init_from. Keep that.")
        corpus = training_corpus(data, space)
        held_out = _held_out(data, corpus)
        if record:
            vocabulary, growth = record.vocabulary, earlier.growth if earlier else []
        else:
            vocabulary, growth = _vocabulary(config, corpus, parent, earlier)
        if earlier:
            _require_only_additions(earlier, corpus, vocabulary)
        prepared = with_rows(corpus, vocabulary, held_out)
        summary = summarize(prepared, config.train)
        origin = earlier.parent if earlier else parent and parent.vocabulary.digest
        more = {"place": store.root, "parent": origin, "growth": growth}
        manifest = _with_copies(prepared, held_out).model_copy(update=more)
        check_lock()
        manifest.with_vocabulary(store, vocabulary).write(store)
        for folder in STAGED, SCRATCH:
            store.remove(folder)
    return summary


def check(
    config: Config,
    vocabulary: Vocabulary | None = None,
    *,
    init_from: PathName | None = None,
    scheduler: str | None = None,
) -> dict[str, Any]:
    """Sizes, leaks, misalignment and other findings about the corpus, as `check --json` prints.

    Tokens are those of `vocabulary`, or else those that `train` would use with these arguments.
    `scheduler` is the address of a Dask cluster, whose workers must see the cache.
    """
    require_config(config)
    config = with_prepared(config, has_vocabulary=bool(vocabulary or init_from))
    config, parent = _with_parent(config, None if vocabulary else init_from)
    with workspace(Workspace.in_cache().store, scheduler) as space:
        corpus = open_corpus(config.data, space)
        held_out = _held_out(config.data, corpus) if isinstance(corpus, Corpus) else {}
        if parent:
            vocabulary, _ = grown_vocabulary(config, parent.config, parent.vocabulary, corpus)
        prepared = with_rows(corpus, vocabulary or new_vocabulary(corpus), held_out)
    return summarize(prepared, config.train)


def _with_parent(config: Config, init_from: PathName | None) -> tuple[Config, Record | None]:
    parent = Record.open(init_from) if init_from else None
    return resolve(config, None, parent, dtype="float32") if parent else config, parent


def _held_out(data: DataConfig, corpus: Corpus) -> HeldOutTexts:
    return {split: held_out_corpus(data, split, corpus.sizes, corpus.space) for split in HELD_OUT}


@contextlib.contextmanager
def _claimed(output: PathName) -> Iterator[tuple[Store, lock.Check]]:
    path, store = as_path(output), store_at(output)
    is_ours = store.get(_BEGUN) is not None or Manifest.find(store)
    names = {entry.name for entry in path.iterdir()} if path.is_dir() else set()
    if not is_ours and (names - {lock.LOCK_NAME} or (path.exists() and not path.is_dir())):
        raise UserError(f"{path} holds other things than a prepared corpus. Choose a new folder.")
    with reporting_write_errors(path), lock.locked(path) as check_lock:
        store.put(_BEGUN, b"")
        yield store, check_lock


def _vocabulary(
    config: Config, corpus: Corpus, parent: Record | None, earlier: Manifest | None
) -> tuple[Vocabulary, list[Change]]:
    """It is made once for a folder, as another one would change every shard."""
    store, data = corpus.space.store, corpus.config
    if parent and earlier:
        vocabulary, more = grown_vocabulary(config, config, earlier.read_vocabulary(store), corpus)
        return vocabulary, [*earlier.growth, *more]
    if parent:
        return grown_vocabulary(config, parent.config, parent.vocabulary, corpus)
    if earlier:
        return earlier.read_vocabulary(store).extended(corpus)[0], []
    key = ["vocabulary", data.vocab.model_dump(), data.normalize, [own.digests for own in corpus]]
    stored = store.remembered(STAGED, key, lambda: imported.as_json(new_vocabulary(corpus)))
    return imported.from_json(stored).extended(corpus)[0], []


def _require_only_additions(earlier: Manifest, corpus: Corpus, vocabulary: Vocabulary) -> None:
    """Runs that train from the folder must be able to resume from it."""
    root, sizes = corpus.space.store.root, corpus.sizes
    entries = [entry for entry in earlier.entries if entry.split == "train"]
    for direction, size in Mixture(earlier.data, entries, ()).sizes.items():
        if direction not in sizes:
            raise UserError(
                f"{root} holds {direction}, and this config does not. List all of its text beside "
                "the new, or choose a new folder."
            )
        if sizes[direction] < size:
            log.warning(
                "%s now has %d pairs in %s, and had %d.", root, sizes[direction], direction, size
            )
    for entry in entries:
        if entry.tokenization != tokenization(vocabulary, entry.direction, entry.tag):
            raise UserError(
                f"The new text needs tags or pieces that would change the tokens of "
                f"{entry.direction} in {root}. Choose a new folder."
            )


def _with_copies(prepared: Prepared, held_out: HeldOutTexts) -> Manifest:
    """The manifest, once the folder has the text of the dev and test sets."""
    store = prepared.store
    sets = [(split, bitext) for split, own in held_out.items() for bitext in own]
    names = concurrently(lambda named: write_copies(store, *named), sets, store.is_remote)
    pairs = zip(prepared.held_out, names, strict=True)
    copied = [entry.model_copy(update={"copies": own}) for entry, own in pairs]
    return prepared.manifest.model_copy(update={"entries": [*prepared, *copied]})
