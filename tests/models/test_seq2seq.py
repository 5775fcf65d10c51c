import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

from gshard_moe.data.batching.packing import pack
from gshard_moe.layers.noise import hash_key, row_keys
from gshard_moe.layers.weights import split_weights
from gshard_moe.models import VocabSizes, abstract_model
from tests import small

DEEP = ("model.encoder_layers=3", "model.decoder_layers=4")
SOURCES, TARGETS = small.sentences(6, 0), small.sentences(6, 1)


@pytest.fixture(scope="module")
def model():
    return small.model(*DEEP)


@nnx.jit
def logits(model, batch):
    return model.embedding.logits(model(batch)[0])


def one_pair_a_row():
    rows = [pack([source], [target], 16) for source, target in zip(SOURCES, TARGETS, strict=True)]
    return small.batch_of(np.concatenate(rows))


@pytest.fixture(
    scope="module",
    params=[
        DEEP,
        ("model={positions: rotary, heads: 4, kv_heads: 2, head_size: 6, qk_norm: true}",),
        ("model={positions: relative, heads: 4, kv_heads: 2}",),
    ],
    ids=["sinusoidal", "rotary", "relative"],
)
def any_model(request):
    model, rng = small.model(*request.param), np.random.default_rng(0)
    for stack in model.encoder, model.decoder:
        if stack.positions:  # whose biases start at zero
            stack.positions.table[...] = rng.standard_normal(
                stack.positions.table.shape, np.float32
            )
    return model


def test_packed_equals_unpacked(any_model):
    model = any_model
    alone = logits(model, one_pair_a_row())
    packed = small.batch_of(
        np.pad(rows := pack(SOURCES, TARGETS, 16), [(0, 6 - len(rows)), (0, 0), (0, 0)])
    )
    assert len(rows) < 6
    together = logits(model, packed)
    seen = set()
    for row, segments in enumerate(packed["target_segment"]):
        for segment in set(segments) - {0}:
            seen.add(i := TARGETS.index(list(packed["target"][row, segments == segment])))
            small.assert_trees_close(
                together[row, segments == segment], alone[i, : len(TARGETS[i])]
            )
    assert len(seen) == 6


def test_the_order_of_the_source_matters(any_model):
    batch = one_pair_a_row()
    swapped = batch | {"source": batch["source"][:, [1, 0, *range(2, 16)]]}
    assert np.abs(logits(any_model, swapped) - logits(any_model, batch))[:, 0].max() > 1e-2


def test_later_targets_do_not_change_earlier_logits(model):
    batch = one_pair_a_row()
    changed = batch | {"target_input": batch["target_input"].copy()}
    changed["target_input"][:, 2:] = 7
    before, after = logits(model, batch), logits(model, changed)
    small.assert_trees_close(after[:, :2], before[:, :2])
    assert not np.allclose(after[:, 2], before[:, 2], atol=1e-2)


def test_cached_decoding_equals_the_full_pass(any_model):
    model, batch, steps = any_model, one_pair_a_row(), 9

    decode = nnx.jit(lambda model: small.decoded(model, batch, steps))
    real = batch["target_segment"][:, :steps] > 0
    small.assert_trees_close(decode(model)[real], logits(model, batch)[:, :steps][real])


@pytest.mark.parametrize(("remat", "dispatch"), [("false", "einsum"), ("true", "index")])
@pytest.mark.slow
def test_the_balance_loss_alone_reaches_every_router(remat, dispatch):
    model = small.model(*DEEP, f"model.remat={remat}", f"model.routing.dispatch={dispatch}")

    def balance(model):
        _, stats = model(small.batch(4), row_keys(hash_key(0), jnp.arange(4)))
        return sum(side.balance_loss.sum() for side in stats.values()), stats

    grads, stats = nnx.jit(nnx.grad(balance, has_aux=True))(model)
    assert {side: len(found.tokens) for side, found in stats.items()} == {"source": 1, "target": 2}
    routers = [g for path, g in jax.tree.leaves_with_path(grads) if "'wg'" in str(path)]
    assert [bool(layer.any()) for stack in routers for layer in stack] == [True] * 3


@pytest.mark.parametrize(
    ("experts", "every", "layers"), [(8, 2, 3), (8, 1, 7), (8, 4, 1), (1, 2, 0)]
)
def test_places_of_experts(experts, every, layers):
    config = small.config(*DEEP, f"model.num_experts={experts}", f"model.moe_every={every}")
    _, weights = split_weights(abstract_model(config.model, VocabSizes(50, 40)))
    assert sum(len(w) for p, w in jax.tree.leaves_with_path(weights) if "'wg'" in str(p)) == layers
    assert {"embedding", "source_embedding"} <= weights.keys()


def test_bfloat16_computes_from_float32_weights(model):
    low = small.model(*DEEP, "model.dtype=bfloat16")
    assert {w.dtype for w in jax.tree.leaves(nnx.state(low))} == {np.dtype("float32")}
    batch = one_pair_a_row()
    gap = np.abs(logits(low, batch) - logits(model, batch))[batch["target_segment"] > 0][:, :50]
    assert 1e-4 < np.median(gap) < 0.05
