"""Finding stretches of a bitext whose lines do not belong together.

Long sentences have long translations. Each pair's lengths are evidence for or against that link,
and a stretch is a run of pairs whose evidence against adds up beyond chance.
"""

import numpy as np

_WINDOW = 50
_WEAKEST_LINK = 0.45  # the least correlation that the best parts of a sound corpus have
_LEAST_SPREAD = 0.15  # lengths that vary less than this say nothing
_MOST_PER_PAIR = 3.0  # so that a few free translations are not enough
_THRESHOLD = 22.0  # in nats


def misaligned_stretches(length_N2: np.ndarray) -> list[tuple[int, int]]:
    """The first and last line of each stretch, counted from 1."""
    line_N = np.flatnonzero(length_N2.min(1) > 0).astype(np.int32)
    if len(line_N) < 2 * _WINDOW:
        return []
    x, y = np.log(length_N2[line_N].T, dtype=np.float32)
    # Judged within windows, as a corpus may be sorted by length or joined from several.
    sample = np.linspace(0, len(x) - _WINDOW, min(len(x) // _WINDOW * 2, 2000)).astype(int)
    x_WN, y_WN = (side[sample[:, None] + np.arange(_WINDOW)] for side in (x, y))
    varied_W = np.minimum(x_WN.std(1), y_WN.std(1)) > _LEAST_SPREAD
    if varied_W.mean() < 0.5:
        return []
    x_WN, y_WN = x_WN[varied_W], y_WN[varied_W]
    dx_WN, dy_WN = x_WN - x_WN.mean(1, keepdims=True), y_WN - y_WN.mean(1, keepdims=True)
    link_W = (dx_WN * dy_WN).mean(1) / x_WN.std(1) / y_WN.std(1)
    if np.quantile(link_W, 0.98) < _WEAKEST_LINK:
        return [(1, len(length_N2))]

    sound_W = link_W >= min(np.median(link_W[link_W >= _WEAKEST_LINK]), link_W.max())
    slope = (dx_WN * dy_WN)[sound_W].sum() / (dx_WN[sound_W] ** 2).sum()
    offset = np.median((y_WN - slope * x_WN)[sound_W])
    scatter = max((dy_WN - slope * dx_WN)[sound_W].std() * 1.15, 0.05)
    spread = dy_WN.std()
    if scatter > 0.9 * spread:
        return []

    # Both predictions follow the neighbourhood, so that a change of genre is no evidence.
    residual = y - slope * x - offset
    linked = _surprise(residual - _local_mean(residual), scatter)
    unlinked = _surprise(y - _local_mean(y), spread)
    total = np.clip(linked - unlinked, -_MOST_PER_PAIR, _MOST_PER_PAIR).cumsum(dtype=np.float64)
    excess = total - np.minimum(np.minimum.accumulate(total), 0)

    starts = np.flatnonzero(np.diff(excess > 0, prepend=False) & (excess > 0))
    peaks = np.maximum.reduceat(excess, starts) if len(starts) else excess[:0]
    ends = np.append(starts[1:], len(excess))
    return [
        (int(line_N[start]) + 1, int(line_N[start + excess[start:end].argmax()]) + 1)
        for start, end in zip(starts[peaks > _THRESHOLD], ends[peaks > _THRESHOLD], strict=True)
    ]


def _local_mean(x: np.ndarray) -> np.ndarray:
    return np.convolve(np.pad(x, 15, "reflect"), np.full(31, 1 / 31, np.float32), "valid")


def _surprise(error: np.ndarray, scale: float) -> np.ndarray:
    """The negative log-density of Student's t with 8 degrees of freedom, up to a constant."""
    return 4.5 * np.log1p((error / np.float32(scale)) ** 2 / 6) + np.float32(np.log(scale))
