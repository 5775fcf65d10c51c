import copy
import json

import jax
import numpy as np
import pytest

from gshard_moe import TrainedModel, Translator, UserError
from gshard_moe.config import Direction
from gshard_moe.decoding.beam_search import length_penalty
from gshard_moe.decoding.engine import Engine
from gshard_moe.decoding.scoring import pair_batches
from gshard_moe.decoding.slots import Request
from tests.released.observe import FIRST
from tests.stored import in_process

DIRECTION = Direction("de", "en")


def test_scores_are_those_of_the_mean_probability(trained):
    model = TrainedModel.load(trained)
    other = copy.copy(model)
    other.weights = jax.tree.map(lambda w: w * 0.8, model.weights)
    [source] = model.vocabulary.framed_sources(DIRECTION, ["vor 12 Tagen"], None)
    decode = model.config.decode
    [[best]] = Engine(model, ensemble=[other])([Request(source, DIRECTION)], decode)

    target = [*best.ids, model.vocabulary.ends[1]]
    [(_, batch)] = pair_batches(model, [(source, target)], DIRECTION, 1)
    probabilities = []
    for own in model, other:
        module = own.module()
        logits_LV = module.embedding.logits(module(batch)[0])[0]
        probabilities.append(jax.nn.softmax(logits_LV)[np.arange(len(target)), np.array(target)])
    expected = np.log(np.mean(probabilities, 0)).sum()
    assert best.score * length_penalty(len(target), decode.length_penalty) == pytest.approx(
        expected, abs=1e-3
    )
    assert abs(expected - np.log(probabilities[0]).sum()) > 0.05


def test_checkpoints_join_by_their_folders(trained):
    def score(*flags):
        flags = f"--workdir={trained}", "--nbest=1", *flags
        return in_process("translate", *flags, input="vor 12 Tagen").stdout.split("\t")[1]

    earlier = min((trained / "checkpoints").glob("[1-9]*"), key=lambda path: int(path.name))
    assert score() == score(f"--ensemble={trained}") != score(f"--ensemble={earlier}")


def test_eval_scores_the_ensemble(trained, blank):
    def chrf(*flags):
        shown = in_process("eval", f"--workdir={blank}", "--json", *flags).stdout
        return json.loads(shown)["mean_chrf"]

    assert chrf() < 5 < chrf(f"--ensemble={trained}")


def test_another_vocabulary_is_refused(trained):
    with pytest.raises(UserError, match="has another vocabulary"):
        Translator.load(trained, ensemble=[FIRST / "adamw"])
