// Attention to a cache of keys and values. It reads only what a query sees, and so the rest of
// the cache need not be initialised.
#pragma once

#include <cmath>

#include "call.h"

// Leaves its result as the memory was.
inline void nothing(const Call&) {}

// keys[B,P,W], values[B,P,W], key[R,W], value[R,W], row[R] -> the first two, in place
// A row counts over B and P. One that is out of range is not written.
template <class T>
void write_cache(const Call& call) {
  Index rows = call.size(0, 0) * call.size(0, 1), W = call.size(0, 2);
  const int32_t* row = call.in<int32_t>(4);
  call.threads.each(2, [&](Index part) {
    const float* from = call.in<float>(2 + part);
    T* to = call.out<T>(part);
    for (Index r = 0, R = call.size(4, 0); r < R; ++r) {
      if (0 <= row[r] && row[r] < rows) copy(from + r * W, to + row[r] * W, W);
    }
  });
}

// The products of a query with the keys at kLanes offsets.
template <class T, bool Whole>
Floats key_scores(const float* query, const T* keys, const Index* offset, Index D) {
  Floats sums[kLanes] = {};
  for (Index d = 0; d < D; d += kLanes) {
    Index left = Whole ? kLanes : D - d;
    Floats q = load(query + d, left);
#pragma GCC unroll 16
    for (int i = 0; i < kLanes; ++i) sums[i] += q * load(keys + offset[i] + d, left);
  }
  return sums_of_lanes(sums);
}

// Turns scores into shares that lack only a divisor, and returns that.
inline float exponentiate(float* score, Index count) {
  Floats largest = load(score), sum{};
  for (Index i = kLanes; i < count; i += kLanes) largest = maximum(largest, load(score + i));
  float top = largest_lane(largest);
  for (Index i = 0; i < count; i += kLanes) {
    Floats share = exponential(load(score + i) - top);
    store(score + i, share);
    sum += share;
  }
  return sum_of_lanes(sum);
}

// Up to `Vectors` vectors of the values' weighted mean. `left` elements of the head remain.
template <int Vectors, class T>
void mix_values(const float* share, float divisor, const T* values, const Index* offset,
                Index count, float* y, Index left) {
  if (Vectors > 1) left = Vectors * kLanes;
  Floats sums[Vectors] = {};
  for (Index i = 0; i < count; ++i) {
#pragma GCC unroll 8
    for (int v = 0; v < Vectors; ++v) {
      sums[v] += share[i] * load(values + offset[i] + v * kLanes, left - v * kLanes);
    }
  }
#pragma GCC unroll 8
  for (int v = 0; v < Vectors; ++v) {
    store(y + v * kLanes, sums[v] * (1 / divisor), left - v * kLanes);
  }
}

// keys[B,P,W], values[B,P,W], query[B,K,N,D], beam[B,K or 1,T], live[B,K], prompt[B], shared[], and
// optionally bias[N,L+T] by the distance from the last position that is seen -> y[B,K,N,D]
// A slot sees `prompt` of its first L places, and takes the first `shared` of those from slot 0.
// Position t of beam k lies at L + t * (P - L) / T + k. A beam of -1 is not seen. W may hold fewer
// heads than N, each for an equal group of the queries' heads.
template <class T>
void attend_cache(const Call& call) {
  Index P = call.size(0, 1), W = call.size(0, 2), K = call.size(2, 1), N = call.size(2, 2);
  Index D = call.size(2, 3), group = N * D / W, views = call.size(3, 1), steps = call.size(3, 2);
  const T *keys = call.in<T>(0), *values = call.in<T>(1);
  const float *queries = call.in<float>(2);
  const int32_t* prompt = call.in<int32_t>(5);
  Index L = call.option("prompt_places"), shared = *call.in<int32_t>(6), longest = L + steps;
  const float* bias = call.inputs.size() > 7 ? call.in<float>(7) : nullptr;
  const int32_t* beams = call.in<int32_t>(3);
  const bool* live = call.in<bool>(4);
  float *ys = call.out<float>(0), scale = 1 / std::sqrt(float(D));
  auto scores = D % kLanes ? key_scores<T, false> : key_scores<T, true>;

  call.threads.each_run(call.size(0, 0) * K, 4 * K, [&](Index begin, Index end) {
    std::vector<Index> offset(longest + kLanes);
    thread_local Scratch scratch;
    Index stride = round_up(longest, kLanes);
    float* shares = scratch.floats(N * stride);
    for (Index row = begin; row < end; ++row) {
      Index b = row / K, seen = 0;
      const int32_t* beam = beams + (b * views + row % views) * steps;
      for (; live[row] && seen < prompt[b]; ++seen) {
        offset[seen] = ((seen < shared ? 0 : b * P) + seen) * W;
      }
      for (Index t = 0, place = b * P + L, next = (P - L) / steps; live[row] && t < steps; ++t) {
        if (beam[t] >= 0) offset[seen++] = (place + t * next + beam[t]) * W;
      }
      const float* query = queries + row * N * D;
      float* y = ys + row * N * D;
      if (seen == 0) {
        std::fill_n(y, N * D, 0.f);
        continue;
      }
      std::fill_n(&offset[seen], kLanes, offset[0]);

      for (Index i = 0; i < seen; i += kLanes) {
        Ints is_seen = lane_numbers() < int32_t(seen - i);
        for (Index n = 0; n < N; ++n) {
          Floats score = scores(query + n * D, keys + n / group * D, &offset[i], D) * scale;
          store(shares + n * stride + i, is_seen ? score : splat(-INFINITY));
        }
      }
      for (Index n = 0; n < N; ++n) {
        float* share = shares + n * stride;
        for (Index i = 0; bias && i < seen; ++i) share[i] += bias[n * longest + seen - 1 - i];
        float divisor = exponentiate(share, seen);
        for (Index d = 0, left = D; left > 0;) {
          Index vectors = left >= 8 * kLanes ? 8 : left >= 4 * kLanes ? 4 : 1;
          auto mix = vectors == 8 ? mix_values<8, T> : vectors == 4 ? mix_values<4, T>
                                                                    : mix_values<1, T>;
          mix(share, divisor, values + n / group * D + d, offset.data(), seen, y + n * D + d, left);
          d += vectors * kLanes;
          left -= vectors * kLanes;
        }
      }
    }
  });
}
