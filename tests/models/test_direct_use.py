"""The models in a program of the user's own."""

import jax
import jax.numpy as jnp
import optax
import pytest
from flax import nnx

from gshard_moe.kernels.choice import fastest_dtype
from gshard_moe.layers.noise import hash_key
from gshard_moe.layers.weights import split_weights
from gshard_moe.models import LanguageModel, Seq2Seq
from tests import small
from tests.parity import assert_near, device_for

ONE_LAYER = "model={encoder_layers: 1, decoder_layers: 1, moe_every: 1}"


@pytest.mark.parametrize(("kind", "sizes"), [(Seq2Seq, (50, None)), (LanguageModel, (50,))])
def test_a_model_resolves_an_automatic_dtype(kind, sizes):
    config = small.config("model.dtype=auto").model
    y_BLM, _ = jax.eval_shape(lambda: kind(config, *sizes, nnx.Rngs(0))(small.batch(4)))
    assert y_BLM.dtype == fastest_dtype()


@pytest.mark.slow
def test_native_kernels_have_second_derivatives(monkeypatch):
    (graph, weights), batch = split_weights(small.model(ONE_LAYER)), small.batch(4)

    def loss(weights):
        model = nnx.merge(graph, weights)
        y_BLM, _ = model(batch, jax.random.split(hash_key(1), 4))
        real_BL = batch["target_segment"] > 0
        return model.embedding.cross_entropy(y_BLM, batch["target"], real_BL, 0.1)

    def second():
        return jax.jit(jax.grad(lambda w: optax.tree.norm(jax.grad(loss)(w))))(weights)

    with device_for("native"):
        found = second()
    monkeypatch.setenv("GSHARD_MOE_NATIVE", "0")
    assert_near(found, second(), 1e-3)


def test_a_dense_model_has_forward_derivatives_without_native_kernels(monkeypatch):
    monkeypatch.setenv("GSHARD_MOE_NATIVE", "0")
    graph, weights = split_weights(small.model(ONE_LAYER, "model.num_experts=1"))

    def total(weights):
        return jnp.sin(nnx.merge(graph, weights)(small.batch(4))[0]).sum()

    grads = jax.jit(jax.grad(total))(weights)
    _, slope = jax.jit(lambda w, dw: jax.jvp(total, (w,), (dw,)))(weights, grads)
    assert float(slope) == pytest.approx(float(optax.tree.norm(grads)) ** 2, rel=1e-4)
