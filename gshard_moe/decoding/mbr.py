"""Minimum Bayes risk decoding: ranking samples by how well they agree with all the others."""

import collections
from collections.abc import Sequence

import numpy as np

from gshard_moe.metrics.registry import scorer
from gshard_moe.metrics.scores import Bleu, Measured
from gshard_moe.text.steps import Translations

_ORDERS, _BETA = range(1, 7), 2  # chrF's


def by_agreement(source: str, samples: Translations, metric: str, bleu: Bleu) -> Translations:
    """The distinct samples, best first. Each one's score is its mean against all samples."""
    counts = collections.Counter(sample.text for sample in samples)
    texts, own = list(counts), scorer(metric, bleu)
    if metric == "chrf":
        score_NN = pairwise_chrf(texts)
    else:
        pairs = [(one, [other]) for one in texts for other in texts]
        statistic_PS = own.statistics([source] * len(pairs), *zip(*pairs, strict=True))
        score_NN = Measured(own, statistic_PS).by_sentence().reshape(len(texts), -1)
    score_N = own.sign * np.average(score_NN, 1, list(counts.values()))
    by_text = {sample.text: sample for sample in samples}
    order_N = np.argsort(-score_N, kind="stable")
    return [by_text[texts[n]]._replace(score=float(score_N[n])) for n in order_N]


def pairwise_chrf(texts: Sequence[str]) -> np.ndarray:
    """sacreBLEU's chrF of each text against each other, with one matrix product for each order."""
    letters = ["".join(text.split()) for text in texts]
    shared_ONN = np.stack([(has_NG := _has(letters, n)) @ has_NG.T for n in _ORDERS]).astype(float)
    count_ON = shared_ONN.diagonal(axis1=1, axis2=2)
    own_ON1, other_O1N = count_ON[..., None], count_ON[:, None]
    orders_NN = np.maximum((own_ON1 * other_O1N > 0).sum(0), 1)
    precision_NN = (shared_ONN / np.maximum(own_ON1, 1)).sum(0) / orders_NN
    recall_NN = precision_NN.T
    divisor_NN = np.maximum(_BETA**2 * precision_NN + recall_NN, np.finfo(float).tiny)
    return 100 * (1 + _BETA**2) * precision_NN * recall_NN / divisor_NN


def _has(texts: Sequence[str], n: int) -> np.ndarray:
    """Which n-grams each text has. The second occurrence of one counts as another n-gram."""
    columns: dict[tuple[str, int], int] = {}
    rows = []
    for text in texts:
        counts = collections.Counter(text[i : i + n] for i in range(len(text) - n + 1))
        grams = ((gram, i) for gram, count in counts.items() for i in range(count))
        rows.append([columns.setdefault(gram, len(columns)) for gram in grams])
    has_NG = np.zeros((len(texts), len(columns)), np.float32)
    for has_G, row in zip(has_NG, rows, strict=True):
        has_G[row] = 1
    return has_NG
