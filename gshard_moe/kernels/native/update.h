// The optimizer's update, in place and in one pass over each weight.
#pragma once

#include <cmath>
#include <numeric>

#include "newton_schulz.h"

// As `Step` in update.py.
struct Step {
  float number, rate, decay, clip, finite;
};

// Any number of arrays -> the sum of their squares
inline void sum_of_squares(const Call& call) {
  constexpr Index kRun = 1 << 14;
  std::vector<std::pair<const float*, Index>> runs;
  for (size_t i = 0; i < call.inputs.size(); ++i) {
    const float* x = call.in<float>(i);
    for (Index left = call.input(i).element_count(); left > 0; left -= kRun, x += kRun) {
      runs.emplace_back(x, std::min(left, kRun));
    }
  }
  std::vector<float> sums(runs.size());
  call.threads.each_run(runs.size(), 8, [&](Index begin, Index end) {
    for (Index run = begin; run < end; ++run) {
      Floats squares{};
      for (auto [x, left] = runs[run]; left > 0; x += kLanes, left -= kLanes) {
        __builtin_prefetch(x + 1024, 0, 2);
        squares += load(x, left) * load(x, left);
      }
      sums[run] = sum_of_lanes(squares);
    }
  });
  *call.out<float>(0) = std::accumulate(sums.begin(), sums.end(), 0.0);
}

// Rounds to bfloat16 at random, as `_stored` in update.py does, or a slow decay would be lost.
INLINE inline void store_moment(Bfloat16* to, Floats x, Step step, Index count) {
  Words noise = (Words)x + uint32_t(step.number) * 0x9E3779B9;
  noise = (noise ^ noise >> 16) * 0x85EBCA6B;
  noise = (noise ^ noise >> 13) * 0xC2B2AE35 >> 16;
  store(to, (Floats)(((Words)x + noise) & 0xFFFF0000), count);
}

INLINE inline void store_moment(float* to, Floats x, Step, Index count) { store(to, x, count); }

// mu, nu, w, grad, step -> mu, nu, w
template <class Moment>
void adamw(const Call& call) {
  const Step step = *call.in<Step>(4);
  if (!step.finite) return;
  float beta1 = call.real_option("beta1"), rest1 = call.real_option("rest1");
  float beta2 = call.real_option("beta2"), rest2 = call.real_option("rest2");
  float epsilon = call.real_option("epsilon");
  float unbias1 = 1 / (1 - std::pow(beta1, step.number));
  float unbias2 = 1 / (1 - std::pow(beta2, step.number));
  Moment *mu = call.out<Moment>(0), *nu = call.out<Moment>(1);
  float* w = call.out<float>(2);
  const float* grad = call.in<float>(3);
  call.threads.each_run(call.input(0).element_count(), 1 << 16, [=](Index begin, Index end) {
    for (Index i = begin, left = end - begin; left > 0; i += kLanes, left -= kLanes) {
      auto fetch = [i](auto*... x) { (__builtin_prefetch(x + i + 256, 0, 2), ...); };
      fetch(grad, w, mu, nu);
      Floats g = load(grad + i, left) * step.clip, weight = load(w + i, left);
      Floats first = beta1 * load(mu + i, left) + rest1 * g;
      Floats second = beta2 * load(nu + i, left) + rest2 * g * g;
      Floats direction = first * unbias1 / (square_root(second * unbias2) + epsilon);
      store(w + i, weight - step.rate * (direction + step.decay * weight), left);
      store_moment(mu + i, first, step, left);
      store_moment(nu + i, second, step, left);
    }
  });
}

// mu[...,I,O], w, grad, step -> mu, w
template <class Moment>
void muon(const Call& call) {
  const Step step = *call.in<Step>(3);
  if (!step.finite) return;
  int rank = call.input(0).dimensions().size();
  Index I = call.size(0, rank - 2), O = call.size(0, rank - 1), size = I * O;
  Index count = call.input(0).element_count() / size;
  float beta = call.real_option("beta"), rest = call.real_option("rest");
  float epsilon = call.real_option("epsilon"), scale = call.real_option("scale");
  // Nesterov's look-ahead, with each term's bias corrected.
  float of_mu = beta / (1 - std::pow(beta, step.number + 1));
  float of_grad = rest / (1 - std::pow(beta, step.number));
  Moment* mus = call.out<Moment>(0);
  float* ws = call.out<float>(1);
  const float* grads = call.in<float>(2);

  Index iterations = call.option("iterations");
  auto orthogonalize = call.option("bfloat16") ? newton_schulz<Bfloat16> : newton_schulz<float>;

  // Threads take whole matrices if those are many or small, and else share each product.
  bool many = count >= call.threads.count() || size <= 1 << 16;
  (many ? call.threads : Threads()).each(count, [=, &call](Index matrix) {
    thread_local Scratch scratch[2];
    float *x = scratch[0].floats(size), *y = scratch[1].floats(size);
    float* w = ws + matrix * size;
    Moment* mu = mus + matrix * size;
    const float* grad = grads + matrix * size;
    Floats squares{};
    for (Index i = 0, left = size; left > 0; i += kLanes, left -= kLanes) {
      Floats g = load(grad + i, left) * step.clip;
      Floats momentum = beta * load(mu + i, left) + rest * g;
      Floats direction = of_mu * momentum + of_grad * g;
      store_moment(mu + i, momentum, step, left);
      store(x + i, direction);
      squares += direction * direction;
    }
    if (step.rate == 0) return;
    float inverse = 1 / (std::sqrt(sum_of_lanes(squares)) + epsilon);
    for (Index i = 0; i < size; i += kLanes) store(x + i, load(x + i) * inverse);

    Ahead ahead;
    ahead.add(w, size);
    if (Index next = call.threads.count(); matrix + next < count) {
      ahead.add(mu + next * size, size);
      ahead.add(grad + next * size, size);
    }
    Threads inner = many ? Threads() : call.threads;
    if (I >= O) {
      orthogonalize(inner, iterations, x, I, O, ahead);
    } else {
      transpose_matrix(x, I, O, y);
      orthogonalize(inner, iterations, y, O, I, ahead);
      transpose_matrix(y, O, I, x);
    }
    for (Index i = 0, left = size; left > 0; i += kLanes, left -= kLanes) {
      Floats weight = load(w + i, left);
      store(w + i, weight - step.rate * (scale * load(x + i) + step.decay * weight), left);
    }
  });
}
