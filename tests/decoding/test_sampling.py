import jax
import jax.numpy as jnp
import numpy as np
import pytest

from gshard_moe.decoding.candidates import draw

KEYS = jax.random.split(jax.random.key(0), 8000)


@pytest.mark.parametrize(
    ("temperature", "top_p", "odds"),
    [
        (1, 1, [1, 5, 3, 1.001, 0]),
        (0.5, 1, [1, 25, 9, 1, 0]),
        (1, 0.7, [0, 5, 3, 0, 0]),
        (1, 1e-9, [0, 1, 0, 0, 0]),
        (0, 1, [0, 1, 0, 0, 0]),
    ],
)
def test_draws_follow_temperature_and_top_p(temperature, top_p, odds):
    logits = jnp.log(jnp.array([1, 5, 3, 1.001, 0]))
    drawn = jax.jit(jax.vmap(lambda key: draw(logits, key, temperature, top_p)))(KEYS)
    shares = np.bincount(drawn, minlength=5) / len(KEYS)
    assert shares == pytest.approx(np.array(odds) / sum(odds), abs=0.02)
    assert ((shares > 0) == (np.array(odds) > 0)).all()
