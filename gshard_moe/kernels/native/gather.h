// The gathers of index dispatch. An index out of range stands for a row of zeros.
#pragma once

#include "call.h"

inline bool in_range(int32_t index, Index size) { return 0 <= index && index < size; }

// x[P,M], index[N,K], weight[N,K] -> y[N,M]
template <class T>
void mix_rows(const Call& call) {
  Index P = call.size(0, 0), M = call.size(0, 1), K = call.size(1, 1);
  const T* x = call.in<T>(0);
  const int32_t* index = call.in<int32_t>(1);
  const float* weight = call.in<float>(2);
  T* y = call.out<T>(0);
  call.threads.each_run(call.size(1, 0), 512, [=](Index begin, Index end) {
    for (Index n = begin; n < end; ++n) {
      const int32_t* later = index + std::min(n + 4, end - 1) * K;
      for (Index m = 0, left = M; left > 0; m += kLanes, left -= kLanes) {
        Floats sum{};
        for (Index k = 0, q = n * K; k < K; ++k, ++q) {
          if (in_range(later[k], P)) __builtin_prefetch(x + later[k] * M + m);
          if (in_range(index[q], P)) sum += weight[q] * load(x + index[q] * M + m, left);
        }
        store(y + n * M + m, sum, left);
      }
    }
  });
}

// x[N,M], index[P], y[P,M] -> dots[P]
template <class T>
void row_dots(const Call& call) {
  Index N = call.size(0, 0), M = call.size(0, 1);
  const T *x = call.in<T>(0), *y = call.in<T>(2);
  const int32_t* index = call.in<int32_t>(1);
  float* dots = call.out<float>(0);
  call.threads.each_run(call.size(1, 0), 512, [=](Index begin, Index end) {
    for (Index p = begin; p < end; ++p) {
      Floats sum{};
      Index left = in_range(index[p], N) ? M : 0;
      for (Index m = 0; left > 0; m += kLanes, left -= kLanes) {
        sum += load(x + index[p] * M + m, left) * load(y + p * M + m, left);
      }
      dots[p] = sum_of_lanes(sum);
    }
  });
}
