"""`MoE` and GShard's annotations in a model of your own, on 8 virtual devices."""

import jax
import jax.numpy as jnp
import optax
from flax import nnx

from gshard_moe.layers import MoE
from gshard_moe.sharding import make_mesh, replicate, split

jax.config.update("jax_platforms", "cpu")
jax.config.update("jax_num_cpu_devices", 8)


class Regressor(nnx.Module):
    def __init__(self, rngs: nnx.Rngs) -> None:
        self.first = nnx.Linear(2, 32, rngs=rngs)
        self.moe = MoE(32, 64, num_experts=8, rngs=rngs)
        self.last = nnx.Linear(32, 1, rngs=rngs)
        for w in self.moe.wi, self.moe.wo:  # one expert on each device
            w[...] = split(w[...], 0)

    def __call__(self, x_GS2: jax.Array, key: jax.Array) -> tuple[jax.Array, jax.Array]:
        h_GSM = split(self.first(x_GS2), 0)  # one group of points on each device
        y_GSM, stats = self.moe(h_GSM, train=True, key=key)
        return self.last(h_GSM + y_GSM)[..., 0], stats.balance_loss


@nnx.jit
def step(model: Regressor, optimizer: nnx.Optimizer, key: jax.Array) -> jax.Array:
    data_key, gate_key = jax.random.split(key)
    x_GS2 = jax.random.normal(data_key, (8, 1024, 2))

    def loss(model: Regressor) -> tuple[jax.Array, jax.Array]:
        y_GS, balance = model(x_GS2, gate_key)
        error = jnp.mean((y_GS - jnp.sin(x_GS2.prod(-1))) ** 2)
        return error + 0.01 * balance, error

    grads, error = nnx.grad(loss, has_aux=True)(model)
    optimizer.update(model, grads)
    return replicate(error)


with jax.set_mesh(make_mesh("expert=8")):
    model = Regressor(nnx.Rngs(0))
    optimizer = nnx.Optimizer(model, optax.adam(0.01), wrt=nnx.Param)
    for i in range(101):
        error = float(step(model, optimizer, jax.random.key(i)))
        if i % 50 == 0:
            print(f"step {i}: error {error:.3f}")
    program = step.lower(model, optimizer, jax.random.key(0)).compile().as_text()
print(f"all-to-alls in a step: {program.count(' all-to-all(')}")
print(f"each device holds {model.moe.wi[...].addressable_shards[0].data.shape} of wi")
