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
    const Index padded = round_up(E, kLanes);
    auto row = reinterpret_cast<Floats*>(scratch.floats(padded * kLanes));  // of each expert
    for (Index first = begin; first < end; first += kLanes) {
      Index tokens = std::min<Index>(kLanes, end - first);
      for (Index e = 0; e < E; e += kLanes) {
        Floats square[kLanes];
        unrolled<kLanes>([&](int i) INLINE {
          square[i] = i < tokens ? load(logits + (first + i) * E + e, E - e) : Floats{};
        });
        transpose(square);
        unrolled<kLanes>([&](int i) INLINE { row[e + i] = square[i]; });
      }
      Floats top = row[0], total{};
      for (Index e = 1; e < E; ++e) top = maximum(row[e], top);
      for (Index e = 0; e < E; ++e) total += row[e] = exponential(row[e] - top);
      Floats inverse = 1 / total;
      for (Index e = 0; e < E; e += kLanes) {
        Floats square[kLanes];
        unrolled<kLanes>([&](int i) INLINE { square[i] = row[e + i] *= inverse; });
        transpose(square);
        unrolled<kLanes>([&](int i) INLINE {
          if (i < tokens) store(probs + (first + i) * E + e, square[i], E - e);
        });
      }
      for (Index i = 0; i < tokens; ++i) log_partition[first + i] = top[i] + std::log(total[i]);

      Ints taken = Ints{} - 1;
      for (Index k = 0; k < K; ++k) {
        Floats best = splat(-INFINITY);
        Ints expert{};
        for (int32_t e = 0; e < E; ++e) {
          row[e] = taken == e ? splat(-INFINITY) : row[e];
          Floats score = row[e] + bias[e];
          expert = score > best ? Ints{} + e : expert;
          best = maximum(best, score);
        }
        taken = expert;
        for (Index i = 0; i < tokens; ++i) {
          chosen[(first + i) * K + k] = expert[i];
          chosen_prob[(first + i) * K + k] = probs[(first + i) * E + expert[i]];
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
