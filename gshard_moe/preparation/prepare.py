"""`prepare` writes a corpus into a folder that training streams from. `check` only audits it."""

import contextlib
import logging
from collections.abc import Iterator
from typing import Any

from gshard_moe.audit.summary import summarize
from gshard_moe.config import Config, DataConfig
from gshard_moe.config.run import require_config
from gshard_moe.data.corpus.discovery import held_out_corpus, training_corpus
from gshard_moe.data.corpus.mixture import Corpus
from gshard_moe.data.files.staging import NOTES, STAGED
from gshard_moe.data.prepared.folder import (
    HELD_OUT,
    Prepared,
    require_settings,
    store_at,
    with_prepared,
    write_copies,
)
from gshard_moe.data.prepared.manifest import Manifest
from gshard_moe.data.tokenizers import imported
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
from gshard_moe.runs.record import Record, require_outside_runs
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
) -> dict[str, Any]:
    """Writes the corpus to `output`, for `data.prepared`. Returns what `check` would.

    It keeps what `output` already holds, so the same call resumes after a kill or adds new text.
    `scheduler` is the address of a Dask cluster. With `init_from`, the tokens suit that run.
    """
    require_config(config)
    require_outside_runs(output)
    config, parent = _with_parent(config, init_from)
    data = config.data.updated(prepared=None)
    with _claimed(output) as store, workspace(store, scheduler) as space:
        if earlier := Manifest.find(store):
            require_settings(store, earlier, config, has_vocabulary=bool(parent))
            if earlier.parent != (parent and parent.vocabulary.digest):
                raise UserError(f"{store.root} was prepared with another --init_from. Keep that.")
        corpus = training_corpus(data, space)
        held_out = _held_out(data, corpus)
        if parent:
            vocabulary, growth = grown_vocabulary(config, parent.config, parent.vocabulary, corpus)
            lineage = {"parent": parent.vocabulary.digest, "growth": growth}
        else:
            vocabulary, lineage = _kept_vocabulary(corpus, earlier), {}
        prepared = with_rows(corpus, vocabulary, held_out)
        summary = summarize(prepared, config.train.steps)
        manifest = _with_copies(prepared, held_out).model_copy(update=lineage)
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
    return summarize(prepared, config.train.steps)


def _with_parent(config: Config, init_from: PathName | None) -> tuple[Config, Record | None]:
    parent = Record.open(init_from) if init_from else None
    return resolve(config, None, parent, dtype="float32") if parent else config, parent


def _held_out(data: DataConfig, corpus: Corpus) -> HeldOutTexts:
    return {split: held_out_corpus(data, split, corpus.sizes, corpus.space) for split in HELD_OUT}


@contextlib.contextmanager
def _claimed(output: PathName) -> Iterator[Store]:
    path, store = as_path(output), store_at(output)
    is_ours = store.get(_BEGUN) is not None or Manifest.find(store)
    names = {entry.name for entry in path.iterdir()} if path.is_dir() else set()
    if not is_ours and (names - {lock.LOCK_NAME} or (path.exists() and not path.is_dir())):
        raise UserError(f"{path} holds other things than a prepared corpus. Choose a new folder.")
    with reporting_write_errors(path), lock.locked(path):
        store.put(_BEGUN, b"")
        yield store


def _kept_vocabulary(corpus: Corpus, earlier: Manifest | None) -> Vocabulary:
    """It is trained once for a folder, as another one would change every shard."""
    store, data = corpus.space.store, corpus.config
    if earlier:
        vocabulary = earlier.read_vocabulary(store)
    else:
        key = ["vocabulary", data.vocab.model_dump(), data.normalize, [x.digests for x in corpus]]
        stored = store.remembered(STAGED, key, lambda: imported.as_json(new_vocabulary(corpus)))
        vocabulary = imported.from_json(stored)
    return vocabulary.extended(corpus)[0]


def _with_copies(prepared: Prepared, held_out: HeldOutTexts) -> Manifest:
    """The manifest, once the folder has the text of the dev and test sets."""
    store = prepared.store
    sets = [(split, bitext) for split, own in held_out.items() for bitext in own]
    names = concurrently(lambda named: write_copies(store, *named), sets, store.is_remote)
    pairs = zip(prepared.held_out, names, strict=True)
    copied = [entry.model_copy(update={"copies": own}) for entry, own in pairs]
    return prepared.manifest.model_copy(update={"entries": [*prepared, *copied]})
