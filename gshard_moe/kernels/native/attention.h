// Attention within segments, one head at a time, whose scores never leave the cache.
//
// Scores are held as [key, query], so that a softmax runs down columns and lanes never mix.
#pragma once

#include <cmath>

#include "multiply.h"

// In a block, which skips the keys of other sentences in its row. So blocks are small.
constexpr Index kQueries = 2 * kLanes;

// The keys that a block of queries reads: the `shared` first of the row, and `own` from `begin`.
struct Span {
  Index shared, begin, own;

  Index size() const { return shared + own; }
  Index key(Index place) const { return place < shared ? place : begin + place - shared; }

  // Calls `run(first key, its place in the span, count)` for each unbroken run.
  template <class Run>
  void each_run(Run run) const {
    if (shared) run(0, 0, shared);
    run(begin, shared, own);
  }
};

// Inputs: query[B,L,N,D], key[B,T,N,D], value[B,T,N,D], query_segment[B,L], key_segment[B,T]
template <class T>
struct Heads {
  explicit Heads(const Call& call)
      : B(call.size(0, 0)), L(call.size(0, 1)), N(call.size(0, 2)), D(call.size(0, 3)),
        keys(call.size(1, 1)), width(round_up(D, kLanes)), scale(1 / std::sqrt(float(D))),
        causal(call.option("causal")), query(call.in<T>(0)), key(call.in<T>(1)),
        value(call.in<T>(2)), query_segment(call.in<int32_t>(3)),
        key_segment(call.in<int32_t>(4)) {}

  // Where position `first` of a head begins, in an array whose rows have `length` positions.
  Index offset(Index head, Index length, Index first = 0) const {
    return ((head / N * length + first) * N + head % N) * D;
  }

  // As float32, and padded with zeros to whole vectors.
  Matrix<float> gather(const T* from, Index rows, float factor, Scratch& scratch) const {
    float* to = scratch.floats(rows * width);
    for (Index i = 0; i < rows; ++i) {
      for (Index d = 0; d < D; d += kLanes) {
        store(to + i * width + d, load(from + i * N * D + d, D - d) * factor);
      }
    }
    return {to, width};
  }

  void scatter(const float* from, Index rows, T* to) const {
    for (Index i = 0; i < rows; ++i) copy(from + i * width, to + i * N * D, D);
  }

  // From the first key that any of `count` queries from `first` sees, to the last.
  Span visible(Index head, Index first, Index count) const {
    const int32_t* own = query_segment + head / N * L + first;
    const int32_t* segment = key_segment + head / N * keys;
    Index begin = keys, end = 0;
    for (Index i = 0; i < count; ++i) {
      if (i > 0 && own[i] == own[i - 1]) continue;
      Index from = std::find(segment, segment + keys, own[i]) - segment, to = keys;
      if (from == keys) return {0, 0, keys};  // padding that sees no key spreads evenly over all
      while (segment[to - 1] != own[i]) --to;
      begin = std::min(begin, from);
      end = std::max(end, to);
    }
    if (causal) end = std::min(end, first + count);
    Index shared = 0;  // of a negative segment, which all see
    while (shared < begin && segment[shared] < 0) ++shared;
    return {shared, begin, std::max<Index>(end - begin, 0)};
  }

  // Of each block of a row. They are the same for all its heads.
  std::vector<Span> spans(Index head) const {
    std::vector<Span> found;
    for (Index first = 0; first < L; first += kQueries) {
      found.push_back(visible(head, first, std::min(kQueries, L - first)));
    }
    return found;
  }

  // The products of the span's rows of `x` with `count` rows of `y`, as [key, query].
  void by_key(Matrix<float> x, Matrix<float> y, Index count, Span span, float* result) const {
    span.each_run([&](Index key, Index place, Index size) {
      float* own = result + place * kQueries;
      multiply(x.from(key, 0), y.transposed(), own, kQueries, {size, count, D});
    });
  }

  // For each of `count` queries, the sum of the span's rows of `x` under its `weight`s.
  void mix_keys(const float* weight, Matrix<float> x, Index count, Span span, float* result) const {
    span.each_run([&](Index key, Index place, Index size) {
      Matrix<float> by_query{weight + place * kQueries, 1, kQueries};
      multiply(by_query, x.from(key, 0), result, width, {count, width, size}, place > 0);
    });
  }

  // Adds to each of the span's rows of `sum` the sum of `count` rows of `y` under its `weight`s.
  void mix_queries(const float* weight, Matrix<float> y, Index count, Span span, float* sum) const {
    span.each_run([&](Index key, Index place, Index size) {
      Matrix<float> own{weight + place * kQueries, kQueries};
      multiply(own, y, sum + key * width, width, {size, width, count}, true);
    });
  }

  // The softmax of the scores of `count` queries from `first`.
  void shares(Index head, Matrix<float> k, Matrix<float> q, Index first, Index count, Span span,
              float* share) const {
    Index seen = span.size();
    by_key(k, q, count, span, share);
    for (Index j = 0; j < count; j += kLanes) {
      auto sees = mask(head, first + j, span);
      Floats top = splat(-1e30f), total{};
      float* const end = share + seen * kQueries;
      for (Index t = 0; t < seen; ++t) {
        float* place = share + t * kQueries + j;
        Floats score = sees(t) ? load(place) : splat(-1e30f);
        store(place, score);
        top = maximum(score, top);
      }
      for (float* place = share + j; place < end; place += kQueries) {
        Floats odds = exponential(load(place) - top);
        store(place, odds);
        total += odds;
      }
      Floats inverse = 1 / total;
      for (float* place = share + j; place < end; place += kQueries) {
        store(place, load(place) * inverse);
      }
    }
  }

  // For a vector of queries from `first`: a function that tells which see a key of the span.
  auto mask(Index head, Index first, Span span) const {
    Ints own = read<Ints>(query_segment + head / N * L + first, L - first);
    Ints last = causal ? lane_numbers() + int32_t(first) : Ints{} + INT32_MAX;
    const int32_t* segment = key_segment + head / N * keys;
    return [=](Index place) {
      Index t = span.key(place);
      return ((own == segment[t]) | -int32_t(segment[t] < 0)) & (last >= int32_t(t));
    };
  }

  const Index B, L, N, D, keys, width;
  const float scale;
  const bool causal;
  const T *query, *key, *value;
  const int32_t *query_segment, *key_segment;
};

// The inputs of Heads -> y[B,L,N,D]
template <class T>
void attention(const Call& call) {
  const Heads<T> h(call);
  T* y = call.out<T>(0);
  call.threads.each_run(h.B * h.N, h.N, [&](Index begin, Index end) {
    thread_local Scratch own[5];
    float* share = own[3].floats(h.keys * kQueries);
    float* result = own[4].floats(kQueries * h.width);
    auto spans = h.spans(begin);
    for (Index head = begin; head < end; ++head) {
      auto k = h.gather(h.key + h.offset(head, h.keys), h.keys, 1, own[0]);
      auto v = h.gather(h.value + h.offset(head, h.keys), h.keys, 1, own[1]);
      for (Index first = 0; first < h.L; first += kQueries) {
        Index count = std::min(kQueries, h.L - first), at = h.offset(head, h.L, first);
        auto q = h.gather(h.query + at, count, h.scale, own[2]);
        Span span = spans[first / kQueries];
        h.shares(head, k, q, first, count, span, share);
        h.mix_keys(share, v, count, span, result);
        h.scatter(result, count, y + at);
      }
    }
  });
}

// The inputs of Heads, dy[B,L,N,D] -> dquery, dkey, dvalue
template <class T>
void attention_backward(const Call& call) {
  const Heads<T> h(call);
  const T* dy = call.in<T>(5);
  T *dquery = call.out<T>(0), *dkey = call.out<T>(1), *dvalue = call.out<T>(2);
  call.threads.each_run(h.B * h.N, h.N, [&](Index begin, Index end) {
    thread_local Scratch own[8];
    float* share = own[4].floats(h.keys * kQueries);
    float* dscore = own[5].floats(h.keys * kQueries);
    float* dq = own[6].floats(kQueries * h.width);
    float* dk = own[7].floats(2 * h.keys * h.width);
    float* dv = dk + h.keys * h.width;
    auto spans = h.spans(begin);
    for (Index head = begin; head < end; ++head) {
      Index keys_at = h.offset(head, h.keys);
      auto k = h.gather(h.key + keys_at, h.keys, 1, own[0]);
      auto v = h.gather(h.value + keys_at, h.keys, 1, own[1]);
      std::fill_n(dk, 2 * h.keys * h.width, 0.f);
      for (Index first = 0; first < h.L; first += kQueries) {
        Span span = spans[first / kQueries];
        Index count = std::min(kQueries, h.L - first), seen = span.size();
        Index at = h.offset(head, h.L, first);
        auto q = h.gather(h.query + at, count, h.scale, own[2]);
        auto dresult = h.gather(dy + at, count, 1, own[3]);
        h.shares(head, k, q, first, count, span, share);
        h.mix_queries(share, dresult, count, span, dv);
        h.by_key(v, dresult, count, span, dscore);
        for (Index j = 0; j < count; j += kLanes) {
          auto sees = h.mask(head, first + j, span);
          Floats mean{};
          for (Index i = j; i < seen * kQueries; i += kQueries) {
            mean += load(share + i) * load(dscore + i);
          }
          for (Index t = 0, i = j; t < seen; ++t, i += kQueries) {
            store(dscore + i, sees(t) ? load(share + i) * (load(dscore + i) - mean) : Floats{});
          }
        }
        h.mix_queries(dscore, q, count, span, dk);
        h.mix_keys(dscore, k, count, span, dq);
        for (Index i = 0; i < count * h.width; i += kLanes) store(dq + i, load(dq + i) * h.scale);
        h.scatter(dq, count, dquery + at);
      }
      h.scatter(dk, h.keys, dkey + keys_at);
      h.scatter(dv, h.keys, dvalue + keys_at);
    }
  });
}
