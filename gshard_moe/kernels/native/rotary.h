// Rotary positions.
#pragma once

#include "call.h"

// x[B,L,N,2H], cosine[B,L,H], sine[B,L,H] -> y[B,L,N,2H]
template <class T>
void rotate(const Call& call) {
  Index N = call.size(0, 2), H = call.size(1, 2);
  const T* x = call.in<T>(0);
  const float *cosines = call.in<float>(1), *sines = call.in<float>(2);
  T* y = call.out<T>(0);
  call.threads.each_run(call.size(0, 0) * call.size(0, 1), 256, [=](Index begin, Index end) {
    for (Index token = begin; token < end; ++token) {
      for (Index h = 0, left = H; left > 0; h += kLanes, left -= kLanes) {
        Floats cosine = load(cosines + token * H + h, left);
        Floats sine = load(sines + token * H + h, left);
        for (Index n = 0, at = token * N * 2 * H + h; n < N; ++n, at += 2 * H) {
          Floats first = load(x + at, left), second = load(x + at + H, left);
          store(y + at, first * cosine - second * sine, left);
          store(y + at + H, second * cosine + first * sine, left);
        }
      }
    }
  });
}
