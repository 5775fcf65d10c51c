"""The MoE layer as plain loops over tokens, to hold the real one against."""

import numpy as np


def route(logits_GSE, capacity, padding_GS, k=2, priority="position", bias=0):
    """The expert, slot and weight of each choice, as [G,S,K] arrays."""
    G, S, E = logits_GSE.shape
    expert, slot, weight = np.full((G, S, k), -1), np.full((G, S, k), -1), np.zeros((G, S, k))
    for g in range(G):
        choices = []
        for s in np.flatnonzero(~padding_GS[g]):
            odds = np.exp(logits_GSE[g, s] - logits_GSE[g, s].max())
            probs = odds / odds.sum()
            best = np.argsort(-(probs + bias), kind="stable")[:k]
            choices.append((s, best, probs[best]))
        if priority == "weight":
            choices.sort(key=lambda choice: -choice[2][0])
        taken = [0] * E
        for rank in range(k):
            for s, best, probs in choices:
                if taken[e := best[rank]] < capacity:
                    expert[g, s, rank], slot[g, s, rank] = e, taken[e]
                    weight[g, s, rank] = probs[rank] / (probs.sum() if k > 1 else 1)
                    taken[e] += 1
    return expert, slot, weight


def feed_forward(layer, x_M, e=...):
    wi, wv, wo = (
        None if w is None else np.float64(w[...])[e] for w in (layer.wi, layer.wv, layer.wo)
    )
    h_H = x_M @ wi
    return (np.maximum(h_H, 0) if wv is None else h_H / (1 + np.exp(-h_H)) * (x_M @ wv)) @ wo


def terms(layer, x_GSM, capacity, padding_GS):
    """[G,S,K,M]: what each choice adds to the output."""
    config, bias = layer.routing, 0 if layer.bias is None else np.asarray(layer.bias[...])
    logits_GSE = x_GSM @ np.asarray(layer.wg[...], np.float64)
    expert, _, weight = route(logits_GSE, capacity, padding_GS, config.top_k, config.priority, bias)
    y_GSKM = np.zeros((*expert.shape, x_GSM.shape[-1]))
    for g, s, k in np.argwhere(expert >= 0):
        y_GSKM[g, s, k] = weight[g, s, k] * feed_forward(layer, x_GSM[g, s], expert[g, s, k])
    return y_GSKM


def moe(layer, x_GSM, capacity, padding_GS):
    y_GSM = terms(layer, x_GSM, capacity, padding_GS).sum(2)
    for g, s in np.argwhere(~padding_GS) if layer.shared else ():
        y_GSM[g, s] += feed_forward(layer.shared, x_GSM[g, s])
    return y_GSM
