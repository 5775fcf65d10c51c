"""All that a run reads, found and checked before it writes anything."""

import hashlib
import json
import logging
from typing import NamedTuple

from gshard_moe.config import Config, Direction
from gshard_moe.data.batches import TrainingRows
from gshard_moe.data.bitext import Bitext
from gshard_moe.data.corpus import direction_sizes, held_out_corpus, training_corpus
from gshard_moe.data.vocabulary import Vocabulary, build_vocabulary, load_pieces
from gshard_moe.errors import UserError
from gshard_moe.evaluation.held_out import HeldOut
from gshard_moe.runs.folder import RunFolder
from gshard_moe.sharding.processes import leader_first, on_all

log = logging.getLogger(__name__)


class Inputs(NamedTuple):
    sizes: dict[Direction, int]
    vocabulary: Vocabulary
    rows: TrainingRows
    dev: HeldOut | None


def prepare_inputs(config: Config, run: RunFolder) -> Inputs:
    inputs = leader_first(lambda: _prepare(config, run))
    dev = inputs.dev and list(inputs.dev.lines.values())
    digest = hashlib.sha256(json.dumps([inputs.rows.digests, dev]).encode()).hexdigest()
    if on_all(lambda: digest, lambda digests: len(set(digests))) > 1:
        raise UserError("The processes read different text. Give all the same config and files.")
    return inputs


def _prepare(config: Config, run: RunFolder) -> Inputs:
    data, train = config.data, config.train
    corpus = training_corpus(data)
    sizes = direction_sizes(corpus)
    held_out = {split: held_out_corpus(data, split, sizes) for split in ("dev", "test")}
    for split, bitexts in held_out.items():
        if bitexts and (missing := sizes.keys() - direction_sizes(bitexts).keys()):
            log.warning("data.%s has no text for %s.", split, ", ".join(sorted(map(str, missing))))
    dev = None
    if held_out["dev"] and 0 < train.eval_every <= train.steps:
        dev = HeldOut(held_out["dev"], config.eval, train.eval_sentences)

    if run.started():
        vocabulary = Vocabulary.load(run.path)
        _check_same_vocabulary(config, run, vocabulary, corpus)
    else:
        vocabulary = build_vocabulary(data, corpus)
    return Inputs(sizes, vocabulary, TrainingRows(data, corpus, vocabulary, config.seed), dev)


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
