import jax
import jax.numpy as jnp
import numpy as np
import pytest

from gshard_moe.kernels import cache
from gshard_moe.kernels.native import library

B, K, T, N = 3, 2, 21, 2


@pytest.fixture(params=cache.FORMS)
def form(request):
    if request.param == "native" and not library.available():
        pytest.skip("no C++ compiler")
    return cache.FORMS[request.param]


def attended(query_ND, key_TND, value_TND, bias_NT=0):
    score_NT = np.einsum("ND,TND->NT", query_ND, key_TND) / query_ND.shape[1] ** 0.5 + bias_NT
    share_NT = np.exp(score_NT - score_NT.max(1, keepdims=True))
    return np.einsum("NT,TND->ND", share_NT / share_NT.sum(1, keepdims=True), value_TND)


@pytest.mark.parametrize(
    ("D", "dtype", "group"),
    [(5, "float32", 1), (200, "float32", 1), (64, "bfloat16", 1), (20, "float32", 3)],
)
def test_slots_that_start_at_different_times_see_only_their_own_ancestors(form, D, dtype, group):
    rng = np.random.default_rng(0)
    bias_NT = rng.standard_normal((group * N, T), np.float32)

    @jax.jit
    def step(kept, new_3BKND, view):
        query, key, value = new_3BKND.astype(dtype)
        kept = kept.append(key[:, :, ::group], value[:, :, ::group], view)
        return kept, kept.attend(query, view).astype(jnp.float32)

    kept, written = form.empty(B, T * K, N, D, dtype), np.zeros((2, B, T, K, group * N, D))
    for clock in range(2 * T + 3):  # round the ring twice
        position_B = clock % np.array([T, 8, 1])
        beam_BKT = np.where(np.arange(T) <= position_B[:, None, None], 0, -1).repeat(K, 1)
        beam_BKT += (beam_BKT == 0) * rng.integers(K, size=(B, K, T))
        new_3BKND = rng.standard_normal((3, B, K, group * N, D), np.float32)
        written[:, np.arange(B), position_B] = new_3BKND[1:, :, :, ::group].repeat(group, 3)
        view = cache.View(beam_BKT, np.ones((B, K), bool), position_B, clock, bias_NT)
        kept, found_BKND = step(kept, new_3BKND, view)
        for b, k in np.ndindex(B, K):
            seen_T = np.arange(position_B[b] + 1)
            keys, values = written[:, b, seen_T, beam_BKT[b, k, seen_T]]
            expected_ND = attended(new_3BKND[0, b, k], keys, values, bias_NT[:, seen_T[::-1]])
            tolerance = 1e-5 if dtype == "float32" else 0.05
            np.testing.assert_allclose(found_BKND[b, k], expected_ND, atol=tolerance)


def test_packed_sources_go_to_their_slots_and_all_beams_share_them(form):
    rng = np.random.default_rng(0)
    key_RND, value_RND = rng.standard_normal((2, 8, N, 6), np.float32)
    slot_R, place_R = np.array([2, 2, 2, B, 0, 0, 1, B]), np.array([0, 1, 2, 0, 0, 1, 0, 0])
    kept = form.empty(B, 4, N, 6, "float32").fill(key_RND, value_RND, slot_R, place_R)
    beam_B1T = np.where(np.arange(4) < np.array([[2], [1], [3]]), 0, -1)[:, None]
    query_BKND = rng.standard_normal((B, K, N, 6), np.float32)
    found_BKND = kept.attend(jnp.asarray(query_BKND), cache.View(beam_B1T, np.ones((B, K), bool)))
    for b, k in np.ndindex(B, K):
        expected_ND = attended(query_BKND[b, k], key_RND[slot_R == b], value_RND[slot_R == b])
        np.testing.assert_allclose(found_BKND[b, k], expected_ND, atol=1e-5)
