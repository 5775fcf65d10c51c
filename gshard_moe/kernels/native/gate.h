// A gate's two passes over all tokens and experts: choosing, and queueing.
#pragma once

#include <cmath>

#include "call.h"
#include "gather.h"

// logits[G,S,E], bias[E] -> probs[G,S,E], log_partition[G,S], expert[G,S,K], prob[G,S,K]
//
// Each lane holds one token, so that lanes never mix however few the experts are.
inline void softmax_top_k(const Call& call) {
  Index E = call.size(0, 2), K = call.output(2).dimensions()[2];
  const float *logits = call.in<float>(0), *bias = call.in<float>(1);
  float *probs = call.out<float>(0), *log_partition = call.out<float>(1);
  float* chosen_prob = call.out<float>(3);
  int32_t* chosen = call.out<int32_t>(2);
  call.threads.each_run(call.size(0, 0) * call.size(0, 1), 512, [=](Index begin, Index end) {
    thread_local Scratch scratch;
    float* by_expert = scratch.floats(E * kLanes);
    for (Index first = begin; first < end; first += kLanes) {
      Index tokens = std::min<Index>(kLanes, end - first);
      transpose_matrix(logits + first * E, tokens, E, by_expert);
      auto row = [&](Index e) { return load(by_expert + e * tokens, tokens); };
      auto set_row = [&](Index e, Floats value) { store(by_expert + e * tokens, value, tokens); };

      Floats top = row(0), total{};
      for (Index e = 1; e < E; ++e) top = maximum(row(e), top);
      for (Index e = 0; e < E; ++e) {
        Floats odds = exponential(row(e) - top);
        set_row(e, odds);
        total += odds;
      }
      for (Index e = 0; e < E; ++e) set_row(e, row(e) / total);
      transpose_matrix(by_expert, E, tokens, probs + first * E);
      for (Index i = 0; i < tokens; ++i) log_partition[first + i] = top[i] + std::log(total[i]);

      for (Index k = 0; k < K; ++k) {
        Floats best = splat(-INFINITY);
        Ints expert{};
        for (int32_t e = 0; e < E; ++e) {
          Floats score = row(e) + bias[e];
          expert = score > best ? Ints{} + e : expert;
          best = maximum(best, score);
        }
        for (Index i = 0; i < tokens; ++i) {
          chosen[(first + i) * K + k] = expert[i];
          chosen_prob[(first + i) * K + k] = probs[(first + i) * E + expert[i]];
          by_expert[expert[i] * tokens + i] = -INFINITY;
        }
      }
    }
  });
}

// expert[G,Q] -> position[G,Q], length[G,E]
inline void queue_positions(const Call& call) {
  Index G = call.size(0, 0), Q = call.size(0, 1), E = call.output(1).dimensions()[1];
  const int32_t* expert = call.in<int32_t>(0);
  int32_t *position = call.out<int32_t>(0), *length = call.out<int32_t>(1);
  std::fill_n(length, G * E, 0);
  for (Index g = 0; g < G; ++g) {
    for (Index q = g * Q; q < (g + 1) * Q; ++q) {
      position[q] = in_range(expert[q], E) ? length[g * E + expert[q]]++ : -1;
    }
  }
}
