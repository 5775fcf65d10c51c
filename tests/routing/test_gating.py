import json
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from gshard_moe.errors import UserError
from gshard_moe.routing import expert_capacity, top2_gating, topk_gating
from tests import reference

CASES = sorted((Path(__file__).parent / "vectors").glob("gate_*.json"))
MODES = {"pre": "before_drop", "post": "after_drop"}

gate = jax.jit(top2_gating, static_argnames=("normalize", "second_expert"))


def test_all_vectors_are_found():
    assert len(CASES) == 18
    assert sum("grad_combine" in path.read_text() for path in CASES) == 13


@pytest.mark.parametrize("path", CASES, ids=lambda path: path.stem)
def test_matches_reference_vectors(path):
    case = json.loads(path.read_text())

    def results(logits, mode):
        def route(logits):
            return top2_gating(
                logits,
                case["capacity"],
                padding=np.array(case["paddings"]),
                normalize=MODES[mode],
                second_expert=case["policy"],
                threshold=case.get("threshold") or 0.5,
                uniform=case.get("uniform"),
            )

        def combined(logits):
            routing = route(logits)
            picked = jnp.take_along_axis(jnp.array(case["cotangent"]), routing.expert, axis=-1)
            return (picked * routing.weight).sum()

        return route(logits)._asdict() | {
            "grad_aux": jax.grad(lambda logits: route(logits).aux_loss)(logits),
            "grad_combine": jax.grad(combined)(logits) if "cotangent" in case else None,
        }

    found = jax.jit(lambda x: {mode: results(x, mode) for mode in MODES})(jnp.array(case["logits"]))
    for mode in MODES:
        gradients = [name for name in case["expected"][mode] if name.startswith("grad_")]
        for name in ["expert", "slot", "weight", "aux_loss", *gradients]:
            expected = case["expected"][mode][name]
            tolerance = {"expert": 0, "slot": 0, "weight": 1e-6}.get(name, 1e-5)
            np.testing.assert_allclose(found[mode][name], expected, 0, tolerance, err_msg=name)


@pytest.mark.parametrize("capacity", [1, 40, 300, 600])
def test_long_bfloat16_groups_match_a_loop(capacity):
    rng = np.random.default_rng(capacity)
    logits = jnp.array(rng.normal(size=(2, 600, 5)) + np.arange(5) / 2, jnp.bfloat16)
    padding = rng.random((2, 600)) < 0.2
    routing = gate(logits, capacity, padding=padding)
    exact = np.asarray(logits, np.float64)
    expert, slot, weight = reference.route(exact, capacity, padding)
    np.testing.assert_array_equal(routing.expert, expert)
    np.testing.assert_array_equal(routing.slot, slot)
    np.testing.assert_allclose(routing.weight, weight, atol=1e-6)
    z = np.log(np.exp(exact).sum(-1))[~padding] ** 2
    assert routing.stats.z_loss == pytest.approx(z.mean(), rel=1e-5)
    assert routing.stats.dropped == (expert[~padding] < 0).sum()


@pytest.mark.parametrize("normalize", MODES.values())
def test_extreme_logits_give_finite_results_and_gradients(normalize):
    logits = np.zeros((3, 4, 4), np.float32)
    logits[0] = [1e4, -1e4, -1e4, 0]
    logits[1, 1:] = np.nan
    padding = np.array([[0, 0, 0, 0], [0, 1, 1, 1], [1, 1, 1, 1]], bool)

    def total(logits):
        routing = top2_gating(logits, 1, padding=padding, normalize=normalize)
        return (routing.weight**2).sum() + routing.aux_loss + routing.stats.z_loss, routing

    (value, routing), grad = jax.jit(jax.value_and_grad(total, has_aux=True))(logits)
    assert np.isfinite(value) and np.isfinite(grad).all()
    assert routing.expert[1, 0].tolist() == [0, 1]
    assert (routing.expert[2] == -1).all()


@pytest.mark.parametrize("capacity", [1, 8])
@pytest.mark.parametrize("shift", [0, -100])
def test_balance_loss_is_one_when_even_and_e_when_collapsed(capacity, shift):
    even, collapsed = 50.0 * np.eye(4)[[[0, 1, 2, 3] * 2]], 50.0 * np.eye(4)[[[0] * 8]]
    assert gate(even + shift, capacity).stats.balance_loss == pytest.approx(1)
    assert gate(collapsed + shift, capacity).stats.balance_loss == pytest.approx(4)


def test_router_losses_and_gradients_ignore_padding():
    logits = np.random.default_rng(0).normal(size=(1, 100, 4)).astype(np.float32)

    @jax.jit
    @jax.value_and_grad
    def losses(logits):
        padding = jnp.arange(logits.shape[1])[None] >= 10
        stats = top2_gating(logits, 3, padding=padding).stats
        return stats.balance_loss + stats.z_loss

    value, grad = losses(logits[:, :10])
    for size in 20, 100:
        padded_value, padded_grad = losses(logits[:, :size])
        assert padded_value == pytest.approx(float(value), rel=1e-6)
        np.testing.assert_allclose(padded_grad[:, :10], grad, atol=1e-6)
        assert not padded_grad[:, 10:].any()


def test_random_second_expert_is_tried_in_proportion_to_its_weight():
    logits = np.tile(np.log([0.8, 0.2]), (1, 4000, 1))
    routing = gate(logits, 4000, second_expert="random", key=jax.random.key(0))
    assert (routing.expert[..., 1] >= 0).mean() == pytest.approx(0.4, abs=0.03)
    assert routing.stats.dropped == 0


def test_capacity():
    assert expert_capacity(1.0, 2048, 2048) == 2
    assert expert_capacity(1.1, 100, 4) == 55
    assert expert_capacity(1.0, 10, 3) == 7
    assert expert_capacity(9.0, 10, 2) == 10


@pytest.mark.parametrize(
    ("shape", "options", "message"),
    [
        ((4, 4), {}, r"\[G,S,E\]"),
        ((1, 4, 1), {}, "at least 2"),
        ((1, 4, 4), {"normalize": "pre"}, "before_drop"),
        ((1, 4, 4), {"second_expert": "random"}, "key or uniform"),
    ],
)
def test_bad_arguments(shape, options, message):
    with pytest.raises(UserError, match=message):
        top2_gating(np.zeros(shape), 2, **options)


@pytest.mark.parametrize("k", [1, 2, 3, 4])
@pytest.mark.parametrize("priority", ["position", "weight"])
def test_any_number_of_choices_matches_a_loop_and_shares_no_slot(k, priority):
    rng = np.random.default_rng(k)
    logits = jnp.array(rng.normal(size=(2, 300, 5)) + np.arange(5) / 2, jnp.bfloat16)
    padding = rng.random((2, 300)) < 0.2
    routing = jax.jit(lambda x: topk_gating(x, 40 * k, k=k, padding=padding, priority=priority))(
        logits
    )
    expert, slot, weight = reference.route(np.float64(logits), 40 * k, padding, k, priority)
    np.testing.assert_array_equal(routing.expert, expert)
    np.testing.assert_array_equal(routing.slot, slot)
    np.testing.assert_allclose(routing.weight, weight, atol=1e-6)
    places = [(g, expert[g, s, i], slot[g, s, i]) for g, s, i in np.argwhere(expert >= 0)]
    assert len(set(places)) == len(places) and slot.max() == 40 * k - 1
    assert routing.stats.tried == k * (~padding).sum() > len(places)


def test_each_later_choice_is_tried_by_its_own_weight():
    logits = np.tile(np.log([0.6, 0.3, 0.1]), (1, 4000, 1))
    routing = topk_gating(logits, 4000, k=3, second_expert="random", key=jax.random.key(0))
    assert routing.stats.load / 4000 == pytest.approx([1, 0.6, 0.2], abs=0.03)


@pytest.mark.parametrize(
    ("score", "normalize", "weights"),
    [
        ("softmax", "none", [9 / 14, 4 / 14]),
        ("sigmoid", "none", [0.9, 0.8]),
        ("sigmoid", "before_drop", [9 / 17, 8 / 17]),
    ],
)
def test_scores_and_their_normalisation(score, normalize, weights):
    routing = topk_gating(np.log([[[4, 1, 9]]]), 1, k=2, score=score, normalize=normalize)
    assert routing.expert.tolist() == [[[2, 0]]]
    assert routing.weight[0, 0] == pytest.approx(weights, abs=1e-6)


def test_a_bias_is_added_to_each_sigmoid_and_the_balance_loss_takes_their_shares():
    logits = np.log([[[4, 1, 9]]])  # whose sigmoids are 0.8, 0.5 and 0.9
    routing = topk_gating(logits, 1, k=1, score="sigmoid", bias=[0.11, 0, 0])
    assert (routing.expert.item(), routing.weight.item()) == (0, pytest.approx(0.8))
    assert routing.aux_loss == pytest.approx(3 * 0.8 / 2.2)


@pytest.mark.parametrize(("over", "expected"), [("group", 2), ("batch", 1)])
def test_groups_may_specialise_if_only_the_batch_is_balanced(over, expected):
    pair_GSE = np.array([[[30, 30, 0, 0], [0, 0, 0, 90]], [[0, 0, 30, 30], [0, 0, 0, 90]]])
    padding_GS = np.array([[False, True]] * 2)
    routing = topk_gating(pair_GSE, 2, k=2, padding=padding_GS, balance_over=over)
    assert routing.stats.balance_loss == pytest.approx(expected)
