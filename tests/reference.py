"""The MoE layer as plain loops over tokens, to hold the real one against."""

import numpy as np


def route(logits_GSE, capacity, padding_GS):
    """The expert, slot and weight of each choice, as [G,S,2] arrays."""
    G, S, E = logits_GSE.shape
    expert, slot, weight = np.full((G, S, 2), -1), np.full((G, S, 2), -1), np.zeros((G, S, 2))
    for g in range(G):
        taken = [0] * E
        for k in range(2):
            for s in np.flatnonzero(~padding_GS[g]):
                odds = np.exp(logits_GSE[g, s] - logits_GSE[g, s].max())
                best = np.argsort(-odds, kind="stable")[:2]
                if taken[e := best[k]] < capacity:
                    expert[g, s, k], slot[g, s, k] = e, taken[e]
                    weight[g, s, k] = odds[e] / odds[best].sum()
                    taken[e] += 1
    return expert, slot, weight


def moe(layer, x_GSM, capacity, padding_GS):
    wg, wi, wo = (np.asarray(w[...], np.float64) for w in (layer.wg, layer.wi, layer.wo))
    expert, _, weight = route(x_GSM @ wg, capacity, padding_GS)
    y_GSM = np.zeros(x_GSM.shape)
    for g, s, k in np.argwhere(expert >= 0):
        e = expert[g, s, k]
        y_GSM[g, s] += weight[g, s, k] * np.maximum(x_GSM[g, s] @ wi[e], 0) @ wo[e]
    return y_GSM
