"""Starting a new run with the weights and the vocabulary of another."""

import logging
from collections.abc import Sequence
from typing import Any

import jax

from gshard_moe.cluster.processes import leader_first, on_leader
from gshard_moe.config import Config
from gshard_moe.data.corpus.mixture import Corpus
from gshard_moe.data.tokenizers.growth import Change, Drawn, completed, grown
from gshard_moe.data.tokenizers.vocabulary import Vocabulary
from gshard_moe.errors import UserError
from gshard_moe.runs.checkpoints import Checkpoints
from gshard_moe.runs.folder import OPTIMIZER_KEYS, RunFolder
from gshard_moe.runs.trained import TrainedModel, model_outline
from gshard_moe.sharding.mesh import MeshSizes
from gshard_moe.sharding.placement import shardings
from gshard_moe.training.inheritance import inherited, resumed, wanted_sizes
from gshard_moe.training.inputs import find_texts
from gshard_moe.training.languages import with_languages_of
from gshard_moe.training.new_rows import with_rows

log = logging.getLogger(__name__)

_GROWING_KEYS = ("data.vocab.size", "data.vocab.target_size")


def tuning_config(source: RunFolder, config: Config, run: RunFolder) -> Config:
    """The config with which `run` is fine-tuned from `source`. Refuses it if it cannot be."""
    if on_leader(run.started):
        if run.info().get("origin", {}).get("workdir") != str(source.path):
            raise UserError(
                f"{run.path} holds a run that did not start from {source.path}. Choose a new "
                "--workdir, or resume that run without --init_from."
            )
        return resumed(config, run)
    config = with_languages_of(inherited(config, source), source)
    source.require_same_model(config, but=[*OPTIMIZER_KEYS, *_GROWING_KEYS])
    on_leader(run.check_new)
    on_leader(lambda: Checkpoints(source.checkpoints).select_one("latest"))
    return config


def start_from(source: RunFolder, config: Config, run: RunFolder, mesh: MeshSizes) -> Config:
    """Writes checkpoint 0 of `run`, unless it has begun. Returns the config to train it with."""
    config = tuning_config(source, config, run)
    if on_leader(run.started):
        return config
    corpus = leader_first(lambda: find_texts(config)).corpus
    vocabulary, changes = vocabulary_for(config, source, corpus)
    old = TrainedModel.load(source, mesh=mesh, config=config)
    has_new = _new_ids(changes, 0) or _new_ids(changes, 1)
    if has_new and {"embeddings", "all_but_experts"} & set(config.train.freeze):
        log.warning("The new tokens cannot be learnt, as train.freeze holds the embeddings.")
    graph, shapes = model_outline(config, vocabulary, old.mesh)

    def with_new_rows(weights: Any) -> Any:
        for side, part in enumerate(("source_embedding", "embedding")):
            for name, table in weights.get(part, {}).items():
                own = [change[side] for change in changes]
                weights[part][name] = with_rows(table, len(shapes[part][name]), own)
        return weights

    weights = jax.jit(with_new_rows, out_shardings=shardings(shapes))(old.weights)
    directions = {**old.directions, **corpus.sizes}
    new = TrainedModel(config, vocabulary, directions, old.mesh, graph, weights)
    new.save_as(run, command="train", workdir=str(source.path), steps=[old.step])
    log.info("Starting from step %d of %s", old.step, source.path)
    return config


def vocabulary_for(
    config: Config, source: RunFolder, corpus: Corpus
) -> tuple[Vocabulary, list[Change]]:
    """That of `source`, with what `corpus` needs and any more pieces that `config` asks for."""
    old, vocab = Vocabulary.load(source.path), config.data.vocab
    sizes = wanted_sizes(vocab, source.config().data.vocab, old)
    vocabulary, tag_origins = old.extended(corpus)
    if added := [name for name in vocabulary.target_languages if name not in old.target_languages]:
        log.info("New languages for this model: %s", ", ".join(added))
    changes: list[Change] = []
    if config.train.objective != "distillation":  # which needs the teacher's very tokens
        vocabulary, changes = completed(vocabulary, corpus)
    if sizes:
        vocabulary, more = grown(vocabulary, corpus, sizes, vocab.sample_sentences)
        changes += more
    if changes:
        source_ids, target_ids = _new_ids(changes, 0), _new_ids(changes, 1)
        count = len(target_ids) + (len(source_ids) if old.sizes[1] else 0)
        log.info("The vocabulary gets %s new pieces", f"{count:,}")
    return vocabulary, [tag_origins, *changes]


def _new_ids(changes: Sequence[Change], side: int) -> set[int]:
    """The rows of the source's (0) or the target's (1) table that do not stay as they were."""
    found: set[int] = set()
    for rows in (change[side] for change in changes):
        found.update(rows.ids if isinstance(rows, Drawn) else (i for i in rows if rows[i] != [i]))
    return found
