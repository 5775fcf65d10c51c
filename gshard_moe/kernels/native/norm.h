// RMS normalisation, in one pass over memory each way.
#pragma once

#include <cmath>

#include "call.h"

// Lane i is the mean of `term(place, column)` over row i of `rows`. Rows are short, so a vector of
// them shares one sum across lanes, one root and one division.
template <class Term>
INLINE inline Floats row_means(Index rows, Index M, Term term) {
  Floats sums[kLanes] = {};
  for (Index i = 0; i < rows; ++i) {
    Floats sum{};
    for (Index m = 0; m < M; m += kLanes) sum += term(i * M + m, m);
    sums[i] = sum;
  }
  return sums_of_lanes(sums) / float(M);
}

template <class T>
Floats inverse_rms(const T* x, Index rows, Index M, float epsilon) {
  auto square = [=](Index at, Index m) INLINE { return load(x + at, M - m) * load(x + at, M - m); };
  return 1 / square_root(row_means(rows, M, square) + epsilon);
}

// x[N,M], scale[M] -> y[N,M]
template <class T>
void rms_norm(const Call& call) {
  call.threads.each_run(call.size(0, 0), 256, [&](Index begin, Index end) {
    const Index M = call.size(0, 1);
    const float epsilon = call.real_option("epsilon"), *scale = call.in<float>(1);
    const T* x = call.in<T>(0) + begin * M;
    T* y = call.out<T>(0) + begin * M;
    for (; begin < end; begin += kLanes) {
      Index rows = std::min<Index>(kLanes, end - begin);
      Floats inverse = inverse_rms(x, rows, M, epsilon);
      for (Index i = 0; i < rows; ++i, x += M, y += M) {
        for (Index m = 0, left = M; left > 0; m += kLanes, left -= kLanes) {
          store(y + m, load(x + m, left) * (inverse[i] * load(scale + m, left)), left);
        }
      }
    }
  });
}

// x[N,M], scale[M], dy[N,M] -> dx[N,M], and terms[P,M] that sum to dscale
template <class T>
void rms_norm_backward(const Call& call) {
  const Index N = call.size(0, 0), P = call.output(1).dimensions()[0];
  call.threads.each(P, [&](Index part) {
    const Index M = call.size(0, 1), end = (part + 1) * N / P;
    const float epsilon = call.real_option("epsilon"), *scale = call.in<float>(1);
    Index begin = part * N / P;
    const T *x = call.in<T>(0) + begin * M, *dy = call.in<T>(2) + begin * M;
    T* dx = call.out<T>(0) + begin * M;
    float* term = call.out<float>(1) + part * M;
    std::fill_n(term, M, 0.f);
    for (; begin < end; begin += kLanes) {
      Index rows = std::min<Index>(kLanes, end - begin);
      Floats inverse = inverse_rms(x, rows, M, epsilon);
      Floats radial = inverse * row_means(rows, M, [=](Index at, Index m) INLINE {
        return load(dy + at, M - m) * load(x + at, M - m) * load(scale + m, M - m);
      });
      for (Index i = 0; i < rows; ++i, x += M, dy += M, dx += M) {
        for (Index m = 0, left = M; left > 0; m += kLanes, left -= kLanes) {
          Floats unit = load(x + m, left) * inverse[i], upstream = load(dy + m, left);
          store(term + m, load(term + m, left) + upstream * unit, left);
          store(dx + m, (upstream * load(scale + m, left) - unit * radial[i]) * inverse[i], left);
        }
      }
    }
  });
}
