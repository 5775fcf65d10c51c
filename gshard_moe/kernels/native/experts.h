// Small experts in one pass. A block of an expert's tokens is gathered, and goes through both
// products and the activation while it is in the cache. A dense layer is one expert.
#pragma once

#include "gather.h"
#include "small.h"

// Inputs: x[N,M], wi[E,M,H], wv[E or 0,M,H], wo[E,H,M], weight[N,K], expert[N,K]
// With a `wv` the activation is SwiGLU, and without it is a ReLU.
template <class T>
struct Experts {
  static constexpr Index kBlock = 128;  // choices

  // A run of one expert's choices. All but its first hold their gradients in a `spare` place.
  struct Task {
    Index expert, begin, end, spare;
  };

  explicit Experts(const Call& call)
      : N(call.size(0, 0)), M(call.size(0, 1)), E(call.size(1, 0)), H(call.size(1, 2)),
        K(call.size(4, 1)), halves(call.size(2, 0) ? 2 : 1), x(call.in<T>(0)),
        widening{call.in<float>(1), call.in<float>(2)}, wo(call.in<float>(3)),
        weight(call.in<float>(4)), expert(call.in<int32_t>(5)), choice(N * K), token(N * K) {
    std::vector<Index> next(E + 1);
    for (Index q = 0; q < N * K; ++q) {
      if (in_range(expert[q], E)) ++next[expert[q] + 1];
    }
    // Not by the number of threads, which would then change the order of a sum.
    Index longest = std::max(N * K / 16, 2 * kBlock);
    for (Index e = 0; e < E; ++e) {
      Index count = next[e + 1], parts = std::max<Index>(ceil_div(count, longest), 1);
      for (Index i = 0; i < parts; ++i) {
        Index begin = next[e] + count * i / parts, end = next[e] + count * (i + 1) / parts;
        tasks.push_back({e, begin, end, i ? spares++ : -1});
      }
      next[e + 1] += next[e];
    }
    for (Index n = 0, q = 0; n < N; ++n) {
      for (Index k = 0; k < K; ++k, ++q) {
        if (!in_range(expert[q], E)) continue;
        token[next[expert[q]]] = n;
        choice[next[expert[q]]++] = q;
      }
    }
  }

  // The rows of an array [N,M] for the choices from `first`.
  auto gathered(const T* from, Index first) const {
    return [from, own = &token[first], M = M](Index i) { return from + own[i] * M; };
  }

  // Writes a product's rows to the places of their choices in an array [N,K,M].
  auto scattered(T* to, Index first, Index count) const {
    return [=, own = &choice[first], M = M](Index i, Index j, Floats sum, Floats next) INLINE {
      if (i < count) store_both(to + own[i] * M + j, sum, next, M - j);
    };
  }

  // Calls `serve(task, next task or null)` for each. A thread takes neighbours, so that it knows
  // what to fetch.
  template <class Serve>
  void each_task(Threads threads, Serve serve) const {
    Index run = ceil_div(tasks.size(), 8 * threads.count());
    threads.each_run(tasks.size(), run, [&](Index begin, Index end) {
      for (Index t = begin; t < end; ++t) serve(tasks[t], t + 1 < end ? &tasks[t + 1] : nullptr);
    });
  }

  // What to fetch during the block from `first`: the next block's part of `hidden`, and at the end
  // the next expert's weights.
  void look_ahead(Ahead& ahead, const T* hidden, Index first, Task task, const Task* next) const {
    Index end = std::min(first + kBlock, task.end), count = std::min(kBlock, N * K - end);
    if (next && end == task.end && next->expert != task.expert) {
      ahead.add(wo + next->expert * M * H, M * H);
      for (Index i = 0; i < halves; ++i) ahead.add(widening[i] + next->expert * M * H, M * H);
      count = std::min(count, next->end - end);
    }
    for (Index i = 0; i < halves; ++i) ahead.add(hidden + (i * N * K + end) * H, count * H);
  }

  // y[N,M] from each token's `terms`[N,K,M], with or without the `weights`.
  void sum_choices(Threads threads, const T* terms, const float* weights, T* y) const {
    threads.each_run(N, 256, [=, M = M, K = K, E = E, expert = expert](Index begin, Index end) {
      for (Index n = begin; n < end; ++n) {
        for (Index m = 0; m < M; m += kLanes) {
          Floats sum{};
          for (Index q = n * K; q < (n + 1) * K; ++q) {
            if (!in_range(expert[q], E)) continue;
            sum += (weights ? weights[q] : 1) * load(terms + q * M + m, M - m);
          }
          store(y + n * M + m, sum, M - m);
        }
      }
    });
  }

  const Index N, M, E, H, K, halves;
  const T* const x;
  const float *const widening[2], *const wo, *const weight;
  const int32_t* const expert;
  std::vector<int32_t> choice, token;  // in the order of the experts
  std::vector<Task> tasks;
  Index spares = 0;
};

template <class T>
INLINE inline Floats sigmoid(Floats x) {
  Floats odds = exponential<T>(-maximum(x, -x));
  return (x < 0 ? odds : splat(1)) / (1 + odds);
}

// The inputs of Experts -> y[N,M], hidden[halves,N*K,H], scratch[N,K,M]
// `hidden` is what the activation reads, in the order of the experts.
template <class T>
void experts(const Call& call) {
  const Experts<T> p(call);
  const Index M = p.M, H = p.H, half = p.N * p.K * H;
  T *hidden = call.out<T>(1), *terms = call.out<T>(2);
  p.each_task(call.threads, [&](auto task, auto next) {
    if (task.begin == task.end) return;
    thread_local Scratch own[5];
    Index at = task.expert * M * H, stride = padded_stride(H);
    Matrix<float> widening[2];
    for (Index i = 0; i < p.halves; ++i) {
      widening[i] = across<T>(rows_of(p.widening[i] + at, H), M, H, own[i]);
    }
    auto wo = across<T>(rows_of(p.wo + at, M), H, M, own[2]);
    T* active = reinterpret_cast<T*>(own[3].floats(p.kBlock * stride));

    for (Index first = task.begin; first < task.end; first += p.kBlock) {
      Index count = std::min(p.kBlock, task.end - first);
      Ahead ahead;
      p.look_ahead(ahead, hidden, first, task, next);
      auto x = along<T>(p.gathered(p.x, first), count, M, own[4]);
      for (Index side = p.halves - 1; side >= 0; --side) {
        T* kept = hidden + side * half + first * H;
        bool is_gated = p.halves == 2;
        auto activate = [=](Index i, Index j, Floats low, Floats high) INLINE {
          if (i < count) store_both(kept + i * H + j, low, high, H - j);
          T* place = active + i * stride + j;
          if (!is_gated) return store_both(place, maximum(low, Floats{}), maximum(high, Floats{}));
          if (!side) low *= sigmoid<T>(low) * load(place);
          if (!side) high *= sigmoid<T>(high) * load(place + kLanes);
          store_both(place, low, high);
        };
        multiply_small<T>(x, widening[side], {count, H, M}, ahead, activate);
      }
      Matrix<float> words{reinterpret_cast<float*>(active), stride / kPerWord<T>};
      multiply_small<T>(words, wo, {count, M, H}, ahead, p.scattered(terms, first, count));
    }
  });
  p.sum_choices(call.threads, terms, p.weight, call.out<T>(0));
}

// The activation's value, and its derivatives by the two halves of what it reads.
struct Slopes {
  Floats value, gate, linear;
};

// The linear half, if there is one, lies `half` elements further on.
template <class T>
INLINE inline Slopes slopes(const T* hidden, Index half, Index count) {
  Floats gate = load(hidden, count);
  if (!half) return {maximum(gate, Floats{}), gate > 0 ? splat(1) : Floats{}, Floats{}};
  Floats linear = load(hidden + half, count), open = sigmoid<T>(gate);
  return {gate * open * linear, linear * open * (1 + gate * (1 - open)), gate * open};
}

// Writes or `adds` a' b to a weight's gradient. Both operands are summed across their rows.
template <class T>
void weight_gradient(Matrix<float> a, Matrix<float> b, Sizes sizes, float* dw, bool adds,
                     Ahead& ahead) {
  auto finish = [=](Index i, Index j, Floats low, Floats high) INLINE {
    if (i >= sizes.rows) return;
    float* place = dw + i * sizes.columns + j;
    Index left = sizes.columns - j;
    if (adds) low += load(place, left);
    if (adds) high += load(place + kLanes, left - kLanes);
    store_both(place, low, high, left);
  };
  multiply_small<T>(a.transposed(), b, sizes, ahead, finish);
}

// The inputs of Experts, hidden, dy[N,M] -> dx, dwi, dwv, dwo, dweight, scratch[N,K,M]
template <class T>
void experts_backward(const Call& call) {
  const Experts<T> p(call);
  const Index M = p.M, H = p.H, size = M * H, halves = p.halves;
  const Index half = (halves - 1) * p.N * p.K * H;
  const T *hidden = call.in<T>(6), *dy = call.in<T>(7);
  float* dw[] = {call.out<float>(3), call.out<float>(1), call.out<float>(2)};  // `wo` first
  float* dweight = call.out<float>(4);
  T* terms = call.out<T>(5);
  std::fill_n(dweight, p.N * p.K, 0.f);
  thread_local Scratch spare_scratch;
  float* spares = spare_scratch.floats(p.spares * (1 + halves) * size);
  auto gradient = [&](const auto& task, Index matrix) {
    if (task.spare < 0) return dw[matrix] + task.expert * size;
    return spares + (task.spare * (1 + halves) + matrix) * size;
  };

  p.each_task(call.threads, [&](auto task, auto next) {
    if (task.begin == task.end) {
      for (Index i = 0; i <= halves; ++i) std::fill_n(gradient(task, i), size, 0.f);
      return;
    }
    thread_local Scratch own[8];
    // The halves lie side by side, so that one product sums over both.
    const Index at = task.expert * size, padded = round_up(H, kUnit);
    const Index stride = padded_stride(halves * padded);
    const Index per_half = padded / kPerWord<T> * padded_stride(M);
    float* widening = own[0].floats(halves * per_half);
    for (Index i = 0; i < halves; ++i) {
      flip<T>(rows_of(p.widening[i] + at, H), M, H, widening + i * per_half);
    }
    auto wo = flipped<T>(rows_of(p.wo + at, M), H, M, own[1]);
    T* dhidden = reinterpret_cast<T*>(own[2].floats(p.kBlock * stride));
    T* active = reinterpret_cast<T*>(own[3].floats(p.kBlock * stride));  // times its weight

    for (Index first = task.begin; first < task.end; first += p.kBlock) {
      const Index count = std::min(p.kBlock, task.end - first);
      const bool adds = first > task.begin;
      const int32_t* choice = &p.choice[first];
      Ahead ahead;
      for (Index i = 0; !adds && i <= halves; ++i) ahead.add(gradient(task, i), size);
      p.look_ahead(ahead, hidden, first, task, next);

      Floats dots[p.kBlock];
      std::fill_n(dots, count, Floats{});
      auto differentiate = [=, &dots, weights = p.weight](Index i, Index j, Floats dlow,
                                                          Floats dhigh) INLINE {
        if (i >= count) return;
        const T* kept = hidden + (first + i) * H + j;
        Slopes low = slopes(kept, half, H - j), high = slopes(kept + kLanes, half, H - j - kLanes);
        dots[i] += dlow * low.value + dhigh * high.value;
        float weight = weights[choice[i]];
        dlow *= weight;
        dhigh *= weight;
        Index place = i * stride + j;
        store_both(active + place, weight * low.value, weight * high.value);
        store_both(dhidden + place, dlow * low.gate, dhigh * high.gate);
        if (half) store_both(dhidden + place + padded, dlow * low.linear, dhigh * high.linear);
      };
      auto dy_along = along<T>(p.gathered(dy, first), count, M, own[4]);
      multiply_small<T>(dy_along, wo, {count, H, M}, ahead, differentiate);
      for (Index i = 0; i < count; ++i) dweight[choice[i]] = sum_of_lanes(dots[i]);

      Matrix<float> words{reinterpret_cast<float*>(dhidden), stride / kPerWord<T>};
      Sizes sizes{count, M, (halves - 1) * padded + H};
      auto scatter = p.scattered(terms, first, count);
      multiply_small<T>(words, {widening, padded_stride(M)}, sizes, ahead, scatter);

      auto by_choice = [&](T* h) { return across<T>(rows_of(h, stride), count, H, own[5]); };
      auto x = across<T>(p.gathered(p.x, first), count, M, own[6]);
      auto dresult = across<T>(p.gathered(dy, first), count, M, own[7]);
      weight_gradient<T>(by_choice(active), dresult, {H, M, count}, gradient(task, 0), adds, ahead);
      for (Index i = 0; i < halves; ++i) {
        auto dh = by_choice(dhidden + i * padded);
        weight_gradient<T>(x, dh, {M, H, count}, gradient(task, 1 + i), adds, ahead);
      }
    }
  });

  call.threads.each_run(p.spares ? size : 0, 1 << 12, [&](Index begin, Index end) {
    for (const auto& task : p.tasks) {
      for (Index matrix = 0; task.spare >= 0 && matrix <= halves; ++matrix) {
        const float* part = gradient(task, matrix);
        float* total = dw[matrix] + task.expert * size;
        for (Index i = begin; i < end; i += kLanes) {
          store(total + i, load(total + i, end - i) + load(part + i, end - i), end - i);
        }
      }
    }
  });
  p.sum_choices(call.threads, terms, nullptr, call.out<T>(0));
}
