"""Rotary positions, grouped queries and QK-norm."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

from gshard_moe.config import ModelConfig
from gshard_moe.convert import to_transformers
from gshard_moe.kernels.masks import Segments
from gshard_moe.layers.attention import Attention
from gshard_moe.layers.weights import split_weights
from gshard_moe.models import abstract_model
from gshard_moe.models.sizes import parameters, step_flops
from tests import small

B, L, M, N, D = 2, 9, 12, 6, 8
PEER_NAMES = {
    **{f"w{x}": f"{x}_proj" for x in "qkvo"},
    **{"query_norm": "q_norm", "key_norm": "k_norm"},
}


@pytest.mark.slow
@pytest.mark.parametrize("kv_heads", [1, 2])
def test_outputs_and_gradients_are_those_of_qwen3(kv_heads):
    torch = pytest.importorskip("torch", reason="needs the peers extra")
    qwen3 = pytest.importorskip("transformers.models.qwen3.modeling_qwen3")
    sizes = {"width": M, "heads": N, "head_size": D, "kv_heads": kv_heads}
    config = ModelConfig(**sizes, qk_norm=True, positions="rotary", rope_base=500)
    graph, weights = split_weights(Attention(config, nnx.Rngs(0)))
    rng = np.random.default_rng(0)
    weights = jax.tree.map(lambda w: w + 0.3 * rng.standard_normal(w.shape, np.float32), weights)
    x_BLM, dy_BLM = rng.standard_normal((2, B, L, M), np.float32)
    position_BL, segment_BL = np.arange(L) + np.array([[0], [40]]), np.ones((B, L), np.int32)

    def ours(weights):
        layer = nnx.merge(graph, weights)
        rotation = layer.rotation(jnp.asarray(position_BL))
        mask = Segments(segment_BL, segment_BL, causal=True)
        return layer(x_BLM, layer.key_value(x_BLM, rotation), mask, None, rotation=rotation)

    y_BLM, backward = jax.vjp(jax.jit(ours), weights)
    [grads] = backward(jnp.asarray(dy_BLM))

    settings = qwen3.Qwen3Config(
        hidden_size=M,
        num_attention_heads=N,
        num_key_value_heads=kv_heads,
        head_dim=D,
        rope_parameters={"rope_type": "default", "rope_theta": 500.0},
        attn_implementation="eager",
    )
    peer, x = qwen3.Qwen3Attention(settings, 0), torch.tensor(x_BLM)
    for name, theirs in PEER_NAMES.items():
        [w] = jax.tree.leaves(weights[name])
        getattr(peer, theirs).weight.data = torch.tensor(np.array(w.T))
    angles = qwen3.Qwen3RotaryEmbedding(settings)(x, torch.tensor(position_BL))
    expected, _ = peer(x, angles, torch.full((L, L), -1e9).triu(1)[None, None])
    expected.backward(torch.tensor(dy_BLM))
    small.assert_trees_close(y_BLM, expected.detach().numpy(), 1e-4)
    for name, theirs in PEER_NAMES.items():
        [grad] = jax.tree.leaves(grads[name])
        small.assert_trees_close(grad.T, getattr(peer, theirs).weight.grad.numpy(), 1e-3)


def test_fewer_heads_of_keys_save_their_weights_and_flops():
    full, grouped = (small.config("model.heads=4", f"model.kv_heads={n}") for n in (4, 1))
    counts = [
        parameters(split_weights(abstract_model(x.model, small.VOCAB))[1]) for x in (full, grouped)
    ]
    saved = 6 * 2 * 12 * 9  # in six attentions, keys and values each lose 3 heads of 3
    assert counts[0] - counts[1] == saved
    assert step_flops(full, small.VOCAB) - step_flops(grouped, small.VOCAB) == 6 * saved * 32 * 16


@pytest.mark.parametrize(
    "change", ["positions=rotary", "kv_heads=1", "qk_norm=true", "norm_epsilon=0.1"]
)
def test_no_export_to_transformers_leaves_them_out(change):
    config = small.config("model={architecture: t5, num_experts: 1}", f"model.{change}")
    assert change.partition("=")[0] in next(to_transformers.misfits(config, None))
