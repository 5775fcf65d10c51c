// Losses over the vocabulary, with their gradients, for a chunk of tokens at a time.
#pragma once

#include <cmath>

#include "products.h"

// The inputs begin with x[N,M] and table[V or more,M] for each model, and end with real[N]. The
// results are loss[N], scratch[models,chunk,V or more], and optionally the first model's dx, and
// then its dtable. Only real tokens cost time, which are few where prompts fill the rows.
template <class T>
class VocabularyLoss {
 public:
  explicit VocabularyLoss(const Call& call)
      : M(call.size(0, 1)), V(call.option("vocab_size")), chunk(call.output(1).dimensions()[1]),
        stride(call.output(1).dimensions()[2]), table(call.in<float>(1)),
        loss(call.out<float>(0)), scratch(call.out<float>(1)), call_(call),
        dx_(call.outputs.size() > 2 ? call.out<T>(2) : nullptr),
        dtable_(call.outputs.size() > 3 ? call.out<float>(3) : nullptr) {
    const bool* is_real = call.in<bool>(call.inputs.size() - 1);
    for (Index n = 0, N = call.size(0, 0); n < N; ++n) {
      loss[n] = 0;
      if (is_real[n]) real_.push_back(n);
      if (!is_real[n] && dx_) std::memset(dx_ + n * M, 0, M * sizeof(T));
    }
    if (dtable_) std::fill_n(dtable_, call.size(1, 0) * M, 0.f);
  }

  // Moves on to the next chunk, if there is one.
  bool next() {
    token = token ? token + rows : real_.data();
    rows = std::min<Index>(chunk, real_.data() + real_.size() - token);
    return rows > 0;
  }

  // The chunk's rows of a model's x.
  T* gathered(Index model) {
    Index K = call_.size(2 * model, 1);
    T* x = reinterpret_cast<T*>(gathered_.floats(rows * K));
    const T* all = call_.in<T>(2 * model);
    for (Index i = 0; i < rows; ++i) std::copy_n(all + token[i] * K, K, x + i * K);
    return x;
  }

  // The gradient of row i's logits is `dlogits * factor[i] - smoothing / V`. It overwrites `x`.
  void backward(Matrix<T> dlogits, T* x, const float* factor, float smoothing,
                const float* mean_row) const {
    if (dtable_) {
      std::vector<float> shared(round_up(M, kLanes));  // by all rows of the table
      for (Index i = 0; i < rows; ++i) {
        for (Index m = 0; m < M; m += kLanes) {
          Floats value = load(x + i * M + m, M - m);
          store(&shared[m], load(&shared[m]) + value * (smoothing / V));
          store(x + i * M + m, value * factor[i], M - m);
        }
      }
      auto add = [dtable = dtable_, M = M, shared = shared.data()](const Sums& sums) {
        sums.each([=](Index v, Index m, Floats sum, Index left) INLINE {
          float* place = dtable + v * M + m;
          __builtin_prefetch(place + kTileRows * M, 1, 2);
          store(place, load(place, left) + sum - load(shared + m), left);
        });
      };
      multiply_all<T, T>(call_.threads, {{dlogits.transposed(), {x, M}, {V, M, rows}, add}});
    }
    if (dx_) {
      auto scatter = [=](const Sums& sums) {
        sums.each([=](Index i, Index m, Floats sum, Index left) INLINE {
          sum *= factor[i];
          if (smoothing) sum -= smoothing * load(mean_row + m);
          store(dx_ + token[i] * M + m, sum, left);
        });
      };
      multiply_all<T, float>(call_.threads, {{dlogits, {table, M}, {rows, M, V}, scatter}});
    }
  }

  const Index M, V, chunk, stride;
  const float* const table;
  float *const loss, *const scratch;
  const Index* token = nullptr;  // of each row of the chunk
  Index rows = 0;

 private:
  const Call& call_;
  T* const dx_;
  float* const dtable_;
  std::vector<Index> real_;
  Scratch gathered_;
};

// A row of a table, as the products read it.
template <class T>
INLINE inline Floats load_as(const float* from, Index count) {
  T rounded[kLanes];
  store(rounded, load(from, count));
  return load(rounded);
}

template <class T>
float dot_row(const T* x, const float* row, Index M) {
  Floats sum{};
  for (Index m = 0; m < M; m += kLanes) sum += load(x + m, M - m) * load_as<T>(row + m, M - m);
  return sum_of_lanes(sum);
}

// Writes e^(logit - shift) for each token of a chunk, straight from the product. Gives each
// token's `total` of those, and the `largest` exponent.
template <class T>
void write_odds(Threads threads, const VocabularyLoss<T>& c, const T* x, const float* shift,
                float* total, float* largest) {
  constexpr Index kSlab = 512;  // columns of one task
  Index slabs = ceil_div(c.V, kSlab), rows = c.rows;
  std::vector<float> totals(slabs * rows), tops(slabs * rows);
  threads.each(slabs, [&](Index slab) {
    std::vector<Floats> sums(rows), top(rows);
    Index first = slab * kSlab, stride = c.stride;
    T* odds = reinterpret_cast<T*>(c.scratch) + first;
    auto finish = [=, sums = sums.data(), top = top.data()](const Sums& logits) {
      for (Index r = 0, i = logits.row; r < logits.rows; ++r, ++i) {
        Floats own_sum = sums[i], own_top = top[i], own_shift = splat(shift[i]);
        T* to = odds + i * stride;
        __builtin_prefetch(to + logits.column + kTileRows * stride, 1, 2);
        logits.each_of_row(r, [&](Index, Index v, Floats logit, Index left) INLINE {
          logit -= own_shift;
          if (left < kLanes) logit = lane_numbers() < int32_t(left) ? logit : splat(-INFINITY);
          Floats value = exponential<T>(logit);
          own_top = maximum(logit, own_top);
          own_sum += value;
          store(to + v, value);
        });
        sums[i] = own_sum;
        top[i] = own_top;
      }
    };
    Matrix<float> table{c.table + first * c.M, 1, c.M};
    multiply<T>({x, c.M}, table, {rows, std::min(kSlab, c.V - first), c.M}, finish);
    for (Index i = 0; i < rows; ++i) {
      totals[slab * rows + i] = sum_of_lanes(sums[i]);
      tops[slab * rows + i] = largest_lane(top[i]);
    }
  });
  std::fill_n(total, rows, 0.f);
  std::fill_n(largest, rows, 0.f);
  for (Index i = 0; i < slabs * rows; ++i) {
    total[i % rows] += totals[i];
    largest[i % rows] = std::max(largest[i % rows], tops[i]);
  }
}

// x, table, target[N], real
//
// The odds are taken against the target's logit, which is known beforehand, where the largest is
// not. They are never divided by their sum: the smaller operands of the gradients are.
template <class T>
void cross_entropy(const Call& call) {
  constexpr float kSafeExponent = 50;
  VocabularyLoss<T> c(call);
  const Index M = c.M, V = c.V;
  float smoothing = call.real_option("smoothing");
  auto target = [&, all = call.in<int32_t>(2)](Index i) {
    return std::clamp<Index>(all[c.token[i]], 0, V - 1);
  };
  std::vector<float> mean_row(round_up(M, kLanes));
  for (Index v = 0; smoothing && v < V; ++v) {
    for (Index m = 0; m < M; m += kLanes) {
      store(&mean_row[m], load(&mean_row[m]) + load_as<T>(c.table + v * M + m, M - m) / float(V));
    }
  }

  std::vector<float> wanted(c.chunk), shift(c.chunk), total(c.chunk), largest(c.chunk);
  T* odds = reinterpret_cast<T*>(c.scratch);
  while (c.next()) {
    T* x = c.gathered(0);
    for (Index i = 0; i < c.rows; ++i) {
      shift[i] = wanted[i] = dot_row(x + i * M, c.table + target(i) * M, M);
    }
    write_odds(call.threads, c, x, shift.data(), total.data(), largest.data());
    if (*std::max_element(&largest[0], &largest[0] + c.rows) > kSafeExponent) {
      for (Index i = 0; i < c.rows; ++i) shift[i] += largest[i] > kSafeExponent ? largest[i] : 0;
      write_odds(call.threads, c, x, shift.data(), total.data(), largest.data());
    }
    for (Index i = 0; i < c.rows; ++i) {
      float over_mean = wanted[i] - dot_row(x + i * M, mean_row.data(), M);
      c.loss[c.token[i]] = shift[i] - wanted[i] + std::log(total[i]) + smoothing * over_mean;
      T* own = odds + i * c.stride + target(i);
      store(own, load(own, 1) - (1 - smoothing) * total[i], 1);
      total[i] = 1 / total[i];
    }
    c.backward({odds, c.stride}, x, total.data(), smoothing, mean_row.data());
  }
}

// Pads the logits to whole vectors with minus infinity, and returns the largest.
inline float pad_logits(float* logits, Index V) {
  Floats top = splat(-INFINITY);
  std::fill(logits + V, logits + round_up(V, kLanes), -INFINITY);
  for (Index v = 0; v < V; v += kLanes) top = maximum(load(logits + v), top);
  return largest_lane(top);
}

// Returns a token's divergence from a teacher. It overwrites the logits of both, and the start of
// its own with their gradient.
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

// x, table, the teacher's x and table, real
template <class T>
void divergence(const Call& call) {
  VocabularyLoss<T> c(call);
  float *own = c.scratch, *teacher = own + c.chunk * c.stride;
  std::vector<float> ones(c.chunk, 1);
  auto write_logits = [&](Index model, float* logits) {
    Index K = call.size(2 * model, 1);
    T* x = c.gathered(model);
    Matrix<float> table{call.in<float>(2 * model + 1), 1, K};
    Finish finish = written(logits, c.stride);
    multiply_all<T, float>(call.threads, {{{x, K}, table, {c.rows, c.V, K}, finish}});
    return x;
  };
  while (c.next()) {
    write_logits(1, teacher);
    T* x = write_logits(0, own);
    call.threads.each_run(c.rows, 16, [&](Index begin, Index end) {
      for (Index i = begin; i < end; ++i) {
        c.loss[c.token[i]] = token_divergence<T>(own + i * c.stride, teacher + i * c.stride, c.V);
      }
    });
    c.backward({reinterpret_cast<T*>(own), c.stride * kPerWord<T>}, x, ones.data(), 0, nullptr);
  }
}
