"""Finding stretches of a bitext whose lines do not belong together.

Long sentences have long translations. Each pair's lengths are evidence for or against that link,
and a stretch is a run of pairs whose evidence against adds up beyond chance. Lists of names
and dates do that too, so a stretch must also look shifted, or else wholly unrelated.

In names, x and y are the log lengths of source and target; N counts pairs, W windows, and P the
pairs in a window.
"""

from typing import NamedTuple

import numpy as np

_WINDOW = 50
_MOST_WINDOWS = 2000
_SHIFTED_WINDOWS = 100  # are enough to show that nearly all are shifted
_NEIGHBOURS = 15  # on each side, for a local mean
_WEAKEST_LINK = 0.45  # the least correlation that the best parts of a sound corpus have
_LEAST_SPREAD = 0.15  # lengths that vary less than this say nothing
_LEAST_SCATTER = 0.05
_SCATTER_MARGIN = 1.15  # as the line is fitted to the better windows
_MOST_PER_PAIR = 3.0  # so that a few free translations are not enough
_THRESHOLD = 22.0  # in nats
_LONGEST_SHIFT = 20  # that is tried; a longer one looks unrelated
_SHIFTED_LINK = 0.65  # the least correlation after the right shift
_NEARLY_ALL = 0.9
# Below these correlations a stretch is unrelated. Sound lists of short strings are weakly linked,
# so there it takes a lower one, and many pairs.
_UNRELATED_SENTENCES, _UNRELATED_STRINGS = 0.4, 0.25
_SENTENCE_CHARACTERS, _MANY_PAIRS = 25, 100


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
    link_W = _link(x_WP, y_WP)
    whole = [(1, len(length_N2))]
    if np.quantile(link_W, 0.98) < _WEAKEST_LINK:
        return whole if _is_misaligned(x_N, y_N) else []
    # Where neighbours are alike, some windows of a shifted file pass for sound ones.
    some = slice(None, None, len(x_WP) // _SHIFTED_WINDOWS or 1)
    if _is_shifted(x_WP[some], y_WP[some]).mean() > _NEARLY_ALL:
        return whole

    is_sound_W = link_W >= np.median(link_W[link_W >= _WEAKEST_LINK])
    fit = _fit(x_WP, y_WP, is_sound_W)
    if fit.scatter > 0.9 * fit.spread:  # the source's length would tell too little
        return []
    return [
        (int(line_N[first]) + 1, int(line_N[last]) + 1)
        for first, last in _stretches(_evidence_against(x_N, y_N, fit))
        if _is_misaligned(x_N[first : last + 1], y_N[first : last + 1])
    ]


def _is_misaligned(x_N: np.ndarray, y_N: np.ndarray) -> bool:
    """Whether the lengths match those a few lines away, or else match nothing."""
    dx_N, dy_N = x_N - _local_mean(x_N), y_N - _local_mean(y_N)
    link = _link(dx_N, dy_N)
    if min(x_N.mean(), y_N.mean()) > np.log(_SENTENCE_CHARACTERS):
        is_unrelated = link < _UNRELATED_SENTENCES
    else:
        is_unrelated = (link < _UNRELATED_STRINGS) & (len(x_N) >= _MANY_PAIRS)
    return bool(is_unrelated or _is_shifted(dx_N, dy_N))


def _is_shifted(x: np.ndarray, y: np.ndarray) -> np.ndarray:
    """Whether some shift along the last axis gives a strong link, and a better one."""
    shifts = range(1, min(_LONGEST_SHIFT, x.shape[-1] // 3) + 1)
    links = [_link(a[..., k:], b[..., :-k]) for k in shifts for a, b in [(x, y), (y, x)]]
    return np.max(links, axis=0, initial=0) > np.maximum(_link(x, y), _SHIFTED_LINK)


def _link(x: np.ndarray, y: np.ndarray) -> np.ndarray:
    """The correlation along the last axis."""
    covariance = (_centred(x) * _centred(y)).mean(-1)
    return covariance / (x.std(-1) * y.std(-1) + 1e-9)


def _windows(x_N: np.ndarray) -> np.ndarray:
    """Evenly spread, and overlapping by half unless there would be too many."""
    count = min(len(x_N) // _WINDOW * 2, _MOST_WINDOWS)
    start_W = np.linspace(0, len(x_N) - _WINDOW, count).astype(int)
    return x_N[start_W[:, None] + np.arange(_WINDOW)]


def _centred(x: np.ndarray) -> np.ndarray:
    return x - x.mean(-1, keepdims=True)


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
