"""Finding stretches of a bitext whose lines do not belong together.

Long sentences have long translations. Each pair's lengths are evidence for or against that link,
and a stretch is a run of pairs whose evidence against adds up beyond chance.

In names, x and y are the log lengths of source and target; N counts pairs, W windows, and P the
pairs in a window.
"""

from typing import NamedTuple

import numpy as np

_WINDOW = 50
_MOST_WINDOWS = 2000
_NEIGHBOURS = 15  # on each side, for a local mean
_WEAKEST_LINK = 0.45  # the least correlation that the best parts of a sound corpus have
_LEAST_SPREAD = 0.15  # lengths that vary less than this say nothing
_LEAST_SCATTER = 0.05
_SCATTER_MARGIN = 1.15  # as the line is fitted to the better windows
_MOST_PER_PAIR = 3.0  # so that a few free translations are not enough
_THRESHOLD = 22.0  # in nats


class _Fit(NamedTuple):
    """The line `y = slope * x + offset`."""

    slope: float
    offset: float
    scatter: float  # of y around the line
    spread: float  # of y around its mean


def misaligned_stretches(length_N2: np.ndarray) -> list[tuple[int, int]]:
    """The first and last line of each stretch, counted from 1."""
    line_N = np.flatnonzero(length_N2.min(1) > 0).astype(np.int32)
    if len(line_N) < 2 * _WINDOW:
        return []
    x_N, y_N = np.log(length_N2[line_N].T, dtype=np.float32)

    # Judged within windows, as a corpus may be sorted by length or joined from several.
    x_WP, y_WP = _windows(x_N), _windows(y_N)
    is_varied_W = np.minimum(x_WP.std(1), y_WP.std(1)) > _LEAST_SPREAD
    if is_varied_W.mean() < 0.5:
        return []
    x_WP, y_WP = x_WP[is_varied_W], y_WP[is_varied_W]
    covariance_W = (_centred(x_WP) * _centred(y_WP)).mean(1)
    link_W = covariance_W / x_WP.std(1) / y_WP.std(1)
    if np.quantile(link_W, 0.98) < _WEAKEST_LINK:
        return [(1, len(length_N2))]

    is_sound_W = link_W >= np.median(link_W[link_W >= _WEAKEST_LINK])
    fit = _fit(x_WP, y_WP, is_sound_W)
    if fit.scatter > 0.9 * fit.spread:  # the source's length would tell too little
        return []
    stretches = _stretches(_evidence_against(x_N, y_N, fit))
    return [(int(line_N[first]) + 1, int(line_N[last]) + 1) for first, last in stretches]


def _windows(x_N: np.ndarray) -> np.ndarray:
    """Evenly spread, and overlapping by half unless there would be too many."""
    count = min(len(x_N) // _WINDOW * 2, _MOST_WINDOWS)
    start_W = np.linspace(0, len(x_N) - _WINDOW, count).astype(int)
    return x_N[start_W[:, None] + np.arange(_WINDOW)]


def _centred(x_WP: np.ndarray) -> np.ndarray:
    return x_WP - x_WP.mean(1, keepdims=True)


def _fit(x_WP: np.ndarray, y_WP: np.ndarray, is_sound_W: np.ndarray) -> _Fit:
    """Least squares over the sound windows."""
    spread = _centred(y_WP).std()
    x_WP, y_WP = x_WP[is_sound_W], y_WP[is_sound_W]
    dx_WP, dy_WP = _centred(x_WP), _centred(y_WP)
    slope = (dx_WP * dy_WP).sum() / (dx_WP**2).sum()
    offset = np.median(y_WP - slope * x_WP)
    scatter = (dy_WP - slope * dx_WP).std() * _SCATTER_MARGIN
    return _Fit(slope, offset, max(scatter, _LEAST_SCATTER), spread)


def _evidence_against(x_N: np.ndarray, y_N: np.ndarray, fit: _Fit) -> np.ndarray:
    """How much more surprising each y is when it is predicted from its x."""
    # Both predictions follow the neighbourhood, so that a change of genre is no evidence.
    residual_N = y_N - fit.slope * x_N - fit.offset
    linked_N = _surprise(residual_N - _local_mean(residual_N), fit.scatter)
    unlinked_N = _surprise(y_N - _local_mean(y_N), fit.spread)
    return np.clip(linked_N - unlinked_N, -_MOST_PER_PAIR, _MOST_PER_PAIR)


def _stretches(evidence_N: np.ndarray) -> list[tuple[int, int]]:
    """A CUSUM test. A stretch runs from where the sum leaves its lowest point to its peak."""
    total_N = evidence_N.cumsum(dtype=np.float64)
    lowest_N = np.minimum(np.minimum.accumulate(total_N), 0)
    excess_N = total_N - lowest_N
    is_above_N = excess_N > 0
    starts = np.flatnonzero(is_above_N & np.diff(is_above_N, prepend=False))
    if not len(starts):
        return []
    ends = np.append(starts[1:], len(excess_N))
    is_high = np.maximum.reduceat(excess_N, starts) > _THRESHOLD
    spans = zip(starts[is_high], ends[is_high], strict=True)
    return [(start, start + excess_N[start:end].argmax()) for start, end in spans]


def _local_mean(x_N: np.ndarray) -> np.ndarray:
    size = 2 * _NEIGHBOURS + 1
    padded = np.pad(x_N, _NEIGHBOURS, "reflect")
    return np.convolve(padded, np.full(size, 1 / size, np.float32), "valid")


def _surprise(error: np.ndarray, scale: float) -> np.ndarray:
    """The negative log-density of Student's t with 8 degrees of freedom, up to a constant."""
    return 4.5 * np.log1p((error / np.float32(scale)) ** 2 / 6) + np.float32(np.log(scale))
