// RMS normalisation, in one pass over memory each way.
#pragma once

#include <cmath>

#include "call.h"

template <class T>
float inverse_rms(const T* x, Index M, float epsilon) {
  Floats squares{};
  for (Index m = 0; m < M; m += kLanes) {
    Floats value = load(x + m, M - m);
    squares += value * value;
  }
  return 1 / std::sqrt(sum_of_lanes(squares) / M + epsilon);
}

// x[N,M], scale[M] -> y[N,M]
template <class T>
void rms_norm(const Call& call) {
  Index M = call.size(0, 1);
  float epsilon = call.real_option("epsilon");
  const T* x = call.in<T>(0);
  const float* scale = call.in<float>(1);
  T* y = call.out<T>(0);
  call.threads.each_run(call.size(0, 0), 256, [=](Index begin, Index end) {
    for (Index at = begin * M; at < end * M; at += M) {
      float inverse = inverse_rms(x + at, M, epsilon);
      for (Index m = 0, left = M; left > 0; m += kLanes, left -= kLanes) {
        store(y + at + m, load(x + at + m, left) * (inverse * load(scale + m, left)), left);
      }
    }
  });
}

// x[N,M], scale[M], dy[N,M] -> dx[N,M], and terms[P,M] that sum to dscale
template <class T>
void rms_norm_backward(const Call& call) {
  Index N = call.size(0, 0), M = call.size(0, 1), P = call.output(1).dimensions()[0];
  float epsilon = call.real_option("epsilon");
  const T *x = call.in<T>(0), *dy = call.in<T>(2);
  const float* scale = call.in<float>(1);
  T* dx = call.out<T>(0);
  float* terms = call.out<float>(1);
  call.threads.each(P, [=](Index part) {
    float* term = terms + part * M;
    std::fill_n(term, M, 0.f);
    for (Index at = part * N / P * M, end = (part + 1) * N / P * M; at < end; at += M) {
      float inverse = inverse_rms(x + at, M, epsilon);
      Floats along{};
      for (Index m = 0, left = M; left > 0; m += kLanes, left -= kLanes) {
        along += load(dy + at + m, left) * load(x + at + m, left) * load(scale + m, left);
      }
      float radial = sum_of_lanes(along) * inverse / M;
      for (Index m = 0, left = M; left > 0; m += kLanes, left -= kLanes) {
        Floats unit = load(x + at + m, left) * inverse, upstream = load(dy + at + m, left);
        store(term + m, load(term + m, left) + upstream * unit, left);
        store(dx + at + m, (upstream * load(scale + m, left) - unit * radial) * inverse, left);
      }
    }
  });
}
