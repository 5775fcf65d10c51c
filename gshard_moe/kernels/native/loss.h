// Cross-entropy over the vocabulary, with its gradients, for a chunk of tokens at a time.
#pragma once

#include <cmath>

#include "products.h"

// Returns a token's loss, and overwrites the start of its logits with their gradient.
template <class T>
float token_loss(float* logits, Index V, Index target, float smoothing) {
  Floats sum{}, top = splat(-INFINITY), total{};
  for (Index v = 0; v < V; v += kLanes) sum += load(logits + v, V - v);
  float wanted = (1 - smoothing) * logits[target] + smoothing * sum_of_lanes(sum) / V;

  std::fill(logits + V, logits + round_up(V, kLanes), -INFINITY);
  for (Index v = 0; v < V; v += kLanes) top = maximum(load(logits + v), top);
  float largest = largest_lane(top);
  for (Index v = 0; v < V; v += kLanes) {
    Floats odds = exponential(load(logits + v) - largest);
    store(logits + v, odds);
    total += odds;
  }
  float partition = sum_of_lanes(total), inverse = 1 / partition, floor = smoothing / V;
  logits[target] -= (1 - smoothing) * partition;
  T* gradient = reinterpret_cast<T*>(logits);
  for (Index v = 0; v < V; v += kLanes) store(gradient + v, load(logits + v) * inverse - floor);
  return largest + std::log(partition) - wanted;
}

// x[N,M], table[V or more,M], target[N], real[N] -> loss[N], scratch[chunk,V or more], and
// optionally dx[N,M] and dtable
template <class T>
void cross_entropy(const Call& call) {
  Index N = call.size(0, 0), M = call.size(0, 1), V = call.option("vocab_size");
  Index chunk = call.output(1).dimensions()[0], stride = call.output(1).dimensions()[1];
  float smoothing = call.real_option("smoothing");
  Matrix<T> x{call.in<T>(0), M};
  Matrix<float> table{call.in<float>(1), M};
  const int32_t* target = call.in<int32_t>(2);
  const bool* real = call.in<bool>(3);
  float *loss = call.out<float>(0), *logits = call.out<float>(1);
  Matrix<T> dlogits{reinterpret_cast<T*>(logits), stride * kPerWord<T>};
  bool differentiates = call.outputs.size() > 2;
  T* dx = differentiates ? call.out<T>(2) : nullptr;
  float* dtable = differentiates ? call.out<float>(3) : nullptr;
  if (differentiates) std::fill(dtable + V * M, dtable + call.size(1, 0) * M, 0.f);

  for (Index first = 0; first < N; first += chunk) {
    Index rows = std::min(chunk, N - first);
    Matrix<T> own = x.from(first, 0);
    multiply_all<T, float, float>(call.threads,
                                  {{own, table.transposed(), logits, stride, {rows, V, M}}});
    call.threads.each_run(rows, 16, [&](Index begin, Index end) {
      for (Index i = begin, n = first + begin; i < end; ++i, ++n) {
        float* row = logits + i * stride;
        Index word = std::clamp<Index>(target[n], 0, V - 1);
        loss[n] = real[n] ? token_loss<T>(row, V, word, smoothing) : 0;
        if (!real[n]) std::fill_n(row, V, 0.f);
      }
    });
    if (!differentiates) continue;
    multiply_all<T, float, T>(call.threads, {{dlogits, table, dx + first * M, M, {rows, M, V}}});
    multiply_all<T, T, float>(call.threads,
                              {{dlogits.transposed(), own, dtable, M, {V, M, rows}, first > 0}});
  }
}
