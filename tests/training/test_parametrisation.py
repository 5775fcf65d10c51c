"""muP's coordinate check: a few steps change the outputs as much at one width as at another."""

import jax
import numpy as np
import pytest
from flax import nnx

import gshard_moe
from gshard_moe.runs.record import Record
from tests import small
from tests.stored import by_name
from tests.training import small_runs
from tests.training.test_step import placed, program


def changes(width, optimizer, base_width):
    """The size of the change in the logits, after three steps."""
    step = program(
        None,
        f"model={{width: {width}, hidden: {2 * width}, heads: {width // 16}, dropout: 0}}",
        "model={encoder_layers: 1, decoder_layers: 1, moe_every: 1}",
        f"train.optimizer={{name: {optimizer}, base_width: {base_width}}}",
    )

    @jax.jit
    def logits(weights):
        model = nnx.merge(step.graph, weights)
        return model.embedding.logits(model(small.batch())[0])[..., : small.VOCAB.source]

    state, update = step.initial_state(), step.compile()
    before = np.array(logits(state.weights))
    for number in 1, 2, 3:
        state, _ = update(state, placed(step, small.batch()), np.int32(number), np.float32(1e-3))
    return np.std(logits(state.weights) - before)


@pytest.mark.parametrize("optimizer", ["adamw", "muon"])
def test_a_step_moves_the_logits_alike_at_all_widths(optimizer):
    narrow = changes(32, optimizer, 32)
    assert 1 / 2 < changes(512, optimizer, 32) / narrow < 2
    assert changes(512, optimizer, "null") / narrow > 3


def test_each_weight_gets_its_rate_and_all_keep_their_decay():
    settings = "train.optimizer={name: muon, base_width: 8, weight_decay: 0.5, clip_norm: null}"
    step = program(None, "model.width=32", settings)
    plain = program(None, "model.width=32", settings, "train.optimizer.base_width=null")
    weights = plain.initial_state().weights

    def moves(own, grads):
        optimizer = own.optimizer
        new, _ = jax.jit(optimizer.update)(weights, optimizer.init(weights), grads, 1, 0.1, 1)
        return by_name(jax.tree.map(np.subtract, new, weights))

    decay = moves(plain, zeros := jax.tree.map(np.zeros_like, weights))
    small.assert_trees_close(moves(step, zeros), decay)
    scaled, whole = moves(step, weights), moves(plain, weights)
    moe = "decoder.repeats.0.blocks.1.feed_forward"
    expected = {f"{moe}.wi": 1 / 2, f"{moe}.wg": 1 / 4, f"{moe}_norm.scale": 1}
    expected |= {"embedding.table": 1 / 2, "decoder.norm.scale": 1 / 2}
    for name, factor in expected.items():
        found = np.linalg.norm(scaled[name] - decay[name]) / np.linalg.norm(
            whole[name] - decay[name]
        )
        assert found == pytest.approx(factor, rel=1e-3), name


def test_a_stored_run_keeps_its_parametrisation(tmp_path):
    before = small_runs.small("train.optimizer.base_width=null", "train.steps=1")
    gshard_moe.train(before, tmp_path)
    today = small_runs.small("train.steps=2")
    assert today.train.optimizer.base_width
    gshard_moe.train(today, tmp_path)
    assert Record.open(tmp_path).config.train.optimizer.base_width is None
