// Losses over the vocabulary, with their gradients, for a chunk of tokens at a time.
#pragma once

#include <cmath>

#include "products.h"

// Pads the logits to whole vectors with minus infinity, and returns the largest.
inline float pad_logits(float* logits, Index V) {
  Floats top = splat(-INFINITY);
  std::fill(logits + V, logits + round_up(V, kLanes), -INFINITY);
  for (Index v = 0; v < V; v += kLanes) top = maximum(load(logits + v), top);
  return largest_lane(top);
}

// Returns a token's loss, and overwrites the start of its logits with their gradient.
template <class T>
float token_entropy(float* logits, Index V, Index target, float smoothing) {
  Floats sum{}, total{};
  for (Index v = 0; v < V; v += kLanes) sum += load(logits + v, V - v);
  float wanted = (1 - smoothing) * logits[target] + smoothing * sum_of_lanes(sum) / V;

  float largest = pad_logits(logits, V);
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

// The same for the divergence from the logits of a teacher, which it also overwrites.
template <class T>
float token_divergence(float* logits, float* teacher, Index V) {
  float largest = pad_logits(logits, V), teacher_largest = pad_logits(teacher, V);
  Floats total{}, teacher_total{}, gap{};
  for (Index v = 0; v < V; v += kLanes) {
    Floats own = load(logits + v) - largest, other = load(teacher + v) - teacher_largest;
    Floats odds = exponential(own), wanted = exponential(other);
    store(logits + v, odds);
    store(teacher + v, wanted);
    total += odds;
    teacher_total += wanted;
    gap += wanted == 0 ? Floats{} : wanted * (other - own);  // padding has no gap
  }
  float inverse = 1 / sum_of_lanes(total), teacher_inverse = 1 / sum_of_lanes(teacher_total);
  T* gradient = reinterpret_cast<T*>(logits);
  for (Index v = 0; v < V; v += kLanes) {
    store(gradient + v, load(logits + v) * inverse - load(teacher + v) * teacher_inverse);
  }
  return sum_of_lanes(gap) * teacher_inverse + std::log(teacher_inverse / inverse);
}

// The inputs begin with x[N,M] and table[V or more,M] for each model, and end with real[N]. The
// results are loss[N], scratch[models,chunk,V or more], and optionally the first model's dx, and
// then its dtable. `token_loss` gets a token's number, and its logits in the first and the last
// model. Only real tokens cost time, which are few where prompts fill the rows.
template <class T, class TokenLoss>
void vocabulary_loss(const Call& call, TokenLoss token_loss) {
  Index N = call.size(0, 0), M = call.size(0, 1), V = call.option("vocab_size");
  auto scratch = call.output(1).dimensions();
  Index models = scratch[0], chunk = scratch[1], stride = scratch[2];
  Matrix<float> table{call.in<float>(1), M};
  float *loss = call.out<float>(0), *logits = call.out<float>(1);
  Matrix<T> dlogits{reinterpret_cast<T*>(logits), stride * kPerWord<T>};
  T* dx = call.outputs.size() > 2 ? call.out<T>(2) : nullptr;
  float* dtable = call.outputs.size() > 3 ? call.out<float>(3) : nullptr;

  std::vector<Index> real;
  const bool* is_real = call.in<bool>(call.inputs.size() - 1);
  for (Index n = 0; n < N; ++n) {
    loss[n] = 0;
    if (is_real[n]) real.push_back(n);
    if (!is_real[n] && dx) std::memset(dx + n * M, 0, M * sizeof(T));
  }
  if (dtable) std::fill(dtable + (real.empty() ? 0 : V * M), dtable + call.size(1, 0) * M, 0.f);

  thread_local Scratch gathered;
  for (Index first = 0, count = real.size(); first < count; first += chunk) {
    Index rows = std::min(chunk, count - first);
    const Index* token = &real[first];
    T* x;
    for (Index model = models - 1; model >= 0; --model) {  // so that `x` ends as the first's
      Index K = call.size(2 * model, 1);
      x = reinterpret_cast<T*>(gathered.floats(rows * K));
      const T* all = call.in<T>(2 * model);
      for (Index i = 0; i < rows; ++i) std::copy_n(all + token[i] * K, K, x + i * K);
      Matrix<float> right = Matrix<float>{call.in<float>(2 * model + 1), K}.transposed();
      float* out = logits + model * chunk * stride;
      multiply_all<T, float, float>(call.threads, {{{x, K}, right, out, stride, {rows, V, K}}});
    }
    call.threads.each_run(rows, 16, [&](Index begin, Index end) {
      for (Index i = begin; i < end; ++i) {
        float* row = logits + i * stride;
        loss[token[i]] = token_loss(token[i], row, row + (models - 1) * chunk * stride);
      }
    });
    if (dtable) {
      multiply_all<T, T, float>(
          call.threads, {{dlogits.transposed(), {x, M}, dtable, M, {V, M, rows}, first > 0}});
    }
    if (dx) {
      multiply_all<T, float, T>(call.threads, {{dlogits, table, x, M, {rows, M, V}}});
      for (Index i = 0; i < rows; ++i) std::copy_n(x + i * M, M, dx + token[i] * M);
    }
  }
}

// x, table, target[N], real
template <class T>
void cross_entropy(const Call& call) {
  Index V = call.option("vocab_size");
  float smoothing = call.real_option("smoothing");
  const int32_t* target = call.in<int32_t>(2);
  vocabulary_loss<T>(call, [&](Index n, float* logits, float*) {
    return token_entropy<T>(logits, V, std::clamp<Index>(target[n], 0, V - 1), smoothing);
  });
}

// x, table, the teacher's x and table, real
template <class T>
void divergence(const Call& call) {
  Index V = call.option("vocab_size");
  vocabulary_loss<T>(call, [&](Index, float* logits, float* teacher) {
    return token_divergence<T>(logits, teacher, V);
  });
}
