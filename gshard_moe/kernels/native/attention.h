// Attention within segments, one head at a time, whose scores never leave the registers.
//
// Scores are held as [key,query], so that a softmax runs down columns and lanes never mix.
#pragma once

#include <cmath>

#include "small.h"

// In a block, which skips the keys of other sentences in its row. So blocks are small.
constexpr Index kQueries = 16;
constexpr int kKeys = 8;           // in a tile
constexpr float kHidden = -1e30f;  // finite, so that padding which sees no key spreads evenly

// The keys that a block of queries reads, in whole tiles: [0,shared) and [begin,end).
struct Span {
  Index shared, begin, end;

  template <class Task>
  INLINE void each_tile(Task task) const {
    for (Index t = 0; t < end; t += kKeys) {
      if (t == shared) t = begin;
      if (t < end) task(t);
    }
  }
};

// One row of the inputs: query[B,L,N,D], key[B,T,Nk,D], value[B,T,Nk,D], query_segment[B,L],
// key_segment[B,T], bias[B or 1,N,T,L], dropout[B,N,T,L]. The last two may be empty.
template <class T>
struct AttentionRow {
  using Scores = Floats[kKeys][1];

  AttentionRow(const Call& call, Index row)
      : row(row), L(call.size(0, 1)), N(call.size(0, 2)), D(call.size(0, 3)), keys(call.size(1, 1)),
        key_heads(call.size(1, 2)), width(round_up(D, kLanes)), words(ceil_div(D, kPerWord<T>)),
        scale(1 / std::sqrt(float(D))), causal(call.option("causal")),
        query_segment(call.in<int32_t>(3) + row * L), key_segment(call.in<int32_t>(4) + row * keys),
        bias(by_score(call, 5)), dropout(by_score(call, 6)) {
    for (Index first = 0; first < L; first += kQueries) spans.push_back(visible(first));
  }

  // Calls `task(head, first query, count)` for each block of queries that a head of keys serves.
  template <class Task>
  void each_block(Index key_head, Task task) const {
    for (Index group = N / key_heads, n = key_head * group; n < (key_head + 1) * group; ++n) {
      for (Index i = 0; i < L; i += kQueries) task(n, i, std::min(kQueries, L - i));
    }
  }

  // The rows of one head, in an array that is shaped like the queries or like the keys.
  template <class Element>
  auto by_query(Element* x, Index head, Index first) const {
    return rows_of(x + ((row * L + first) * N + head) * D, N * D);
  }

  template <class Element>
  auto by_key(Element* x, Index head) const {
    return rows_of(x + (row * keys * key_heads + head) * D, key_heads * D);
  }

  // Where a vector of queries keeps the shift of its scores, and after it the inverse divisor.
  Index statistics(Index head, Index first) const {
    return 2 * ((row * N + head) * round_up(L, kQueries) + first);
  }

  // The bias or the dropout of a vector of queries for one key.
  INLINE Floats of_scores(const float* x, Index head, Index key, Index first) const {
    return load(x + (head * keys + key) * L + first, key < keys ? L - first : 0);
  }

  // Gives a function that writes the scores of a vector of queries for the tile of keys from `t`.
  auto scores(Matrix<float> k, Matrix<float> q, Index head, Index first) const {
    Ints own = read<Ints>(query_segment + first, L - first);
    Ints last = causal ? lane_numbers() + int32_t(first) : Ints{} + INT32_MAX;
    Index all_see = causal ? std::min(first, keys) : keys;  // but for their segments
    return [=](Index t, Scores& score) INLINE {
      auto each = [&](auto change) INLINE {
        unrolled<kKeys>([&](int r) INLINE { score[r][0] = change(t + r, score[r][0]); });
      };
      each([](Index, Floats) INLINE { return Floats{}; });
      add_products<T>(score, k.from(t, 0), q, words);
      each([factor = scale](Index, Floats x) INLINE { return x * factor; });
      if (bias) {
        each([&](Index key, Floats x) INLINE { return x + of_scores(bias, head, key, first); });
      }
      const int32_t* segment = key_segment;
      if (t + kKeys <= all_see && segment[t] >= 0) {  // the usual case, without branches
        return each([&](Index key, Floats x) INLINE {
          return own == segment[key] ? x : splat(kHidden);
        });
      }
      each([&](Index key, Floats x) INLINE {
        if (key >= keys) return splat(-INFINITY);
        if (segment[key] >= 0) x = own == segment[key] ? x : splat(kHidden);
        return last >= int32_t(key) ? x : splat(kHidden);
      });
    };
  }

  // Each query's sum of the rows of `x` under its `weights`, times its `factor`.
  template <class Rows>
  void mix_keys(const float* weights, Matrix<float> x, Index first, const float* factor,
                Rows to) const {
    const Span span = spans[first / kQueries];
    const Index count = std::min(kQueries, L - first), size = D;
    for (Index d = 0; d < size; d += kLanes) {
      for (Index i = 0; i < count; i += kKeys) {
        Scores sums = {};
        for (auto [begin, end] : {std::pair{Index{0}, span.shared}, {span.begin, span.end}}) {
          if (begin == end) continue;
          Index word = begin / kPerWord<T>;
          Matrix<float> own{weights + word * kQueries + i, 1, kQueries};
          add_products<T>(sums, own, x.from(word, d), end / kPerWord<T> - word);
        }
        unrolled<kKeys>([&](int r) INLINE {
          if (i + r < count) store(to(i + r) + d, sums[r][0] * factor[i + r], size - d);
        });
      }
    }
  }

  // Adds to each key's row of `totals` the rows of `y` under its `weights`.
  void mix_queries(const T* weights, Matrix<float> y, Index first, float* totals) const {
    constexpr Index depth = kQueries / kPerWord<T>;
    const Index stride = width;
    spans[first / kQueries].each_tile([&](Index t) INLINE {
      Matrix<float> own{reinterpret_cast<const float*>(weights + t * kQueries), depth};
      for (Index d = 0; d < stride; d += kLanes) {
        float* total = totals + t * stride + d;
        Scores sums;
        unrolled<kKeys>([&](int r) INLINE { sums[r][0] = load(total + r * stride); });
        add_products<T>(sums, own, y.from(0, d), depth);
        unrolled<kKeys>([&](int r) INLINE { store(total + r * stride, sums[r][0]); });
      }
    });
  }

  const Index row, L, N, D, keys, key_heads, width, words;
  const float scale;
  const bool causal;
  const int32_t *const query_segment, *const key_segment;
  const float *const bias, *const dropout;
  std::vector<Span> spans;  // of each block

 private:
  const float* by_score(const Call& call, int input) const {
    Index rows = call.size(input, 0);
    return rows ? call.in<float>(input) + row % rows * N * keys * L : nullptr;
  }

  // From the first key that any query of the block sees, to the last.
  Span visible(Index first) const {
    Index last = std::min(first + kQueries, L), begin = keys, end = 0, shared = 0;
    for (Index i = first; i < last; ++i) {
      int32_t own = query_segment[i];
      if (i > first && own == query_segment[i - 1]) continue;
      Index from = std::find(key_segment, key_segment + keys, own) - key_segment, to = keys;
      if (from == keys) return {0, 0, round_up(keys, kKeys)};
      while (key_segment[to - 1] != own) --to;
      begin = std::min(begin, from);
      end = std::max(end, to);
    }
    if (causal) end = std::min(end, last);
    while (shared < begin && key_segment[shared] < 0) ++shared;  // all see a negative segment
    shared = round_up(shared, kKeys);
    begin = std::max(begin / 2 * 2, shared);  // at a whole word
    return {shared, begin, begin + round_up(std::max<Index>(end - begin, 0), kKeys)};
  }
};

// Writes a tile of [key,query] as words, for a sum over the keys.
template <class T>
INLINE inline void store_keys(float* words, Index t, const Floats (&x)[kKeys][1]) {
  unrolled<kKeys / kPerWord<T>>([&](int w) INLINE {
    Floats first = x[w * kPerWord<T>][0], last = x[(w + 1) * kPerWord<T> - 1][0];
    store(words + (t / kPerWord<T> + w) * kQueries, kPerWord<T> == 1 ? first : pairs(first, last));
  });
}

// The next row of some inputs, which the threads are likely to take in turn.
template <class T>
Ahead next_row(const Call& call, Index row, std::initializer_list<int> inputs) {
  Ahead ahead;
  Index next = row + call.threads.count();
  for (int i : inputs) {
    Index size = call.input(i).element_count() / call.size(i, 0);
    if (next < call.size(i, 0)) ahead.add(call.in<T>(i) + next * size, size);
  }
  return ahead;
}

// The inputs of AttentionRow -> y[B,L,N,D], statistics[B,N,2L] with L in whole blocks
template <class T>
void attention(const Call& call) {
  constexpr float kSafeExponent = 40;
  const T *query = call.in<T>(0), *key = call.in<T>(1), *value = call.in<T>(2);
  T* y = call.out<T>(0);
  float* statistics = call.out<float>(1);
  call.threads.each(call.size(0, 0), [&](Index row) {
    thread_local Scratch scratch[4];
    Scratch* own = scratch;
    const AttentionRow<T> h(call, row);
    Ahead ahead = next_row<T>(call, row, {0, 1, 2});
    float *odds = own[0].floats((h.keys + kKeys) * kQueries), inverse[kQueries];
    for (Index key_head = 0; key_head < h.key_heads; ++key_head) {
      auto k = along<T>(h.by_key(key, key_head), h.keys, h.D, own[1], h.keys + kKeys);
      auto v = across<T, kLanes>(h.by_key(value, key_head), h.keys, h.D, own[2], h.keys + kKeys);
      h.each_block(key_head, [&](Index head, Index first, Index count) {
        auto q = flipped<T, kQueries>(h.by_query(query, head, first), count, h.D, own[3]);
        for (Index j = 0; j < kQueries; j += kLanes) {
          auto scores = h.scores(k, q.from(0, j), head, first + j);
          Floats top, total;
          auto exponentiate = [&](Floats shift) {
            Floats largest = splat(kHidden), sum{};
            h.spans[first / kQueries].each_tile([&](Index t) INLINE {
              Floats x[kKeys][1];
              ahead.fetch(4);
              scores(t, x);
              unrolled<kKeys>([&](int r) INLINE {
                largest = maximum(x[r][0], largest);
                x[r][0] = exponential<T>(x[r][0] - shift);
                sum += x[r][0];
              });
              if (h.dropout) {
                unrolled<kKeys>([&](int r) INLINE {
                  x[r][0] *= h.of_scores(h.dropout, head, t + r, first + j);
                });
              }
              store_keys<T>(odds + j, t, x);
            });
            top = largest;
            total = sum;
          };
          // Most scores need no shift. Lane by lane, so that no result depends on its neighbours.
          exponentiate(Floats{});
          Floats size = maximum(top, -top), shift = size > kSafeExponent ? top : Floats{};
          if (largest_lane(size > kSafeExponent ? size : Floats{}) > 0) exponentiate(shift);
          store(inverse + j, 1 / total);
          store_both(statistics + h.statistics(head, first + j), shift, 1 / total);
        }
        h.mix_keys(odds, v, first, inverse, h.by_query(y, head, first));
      });
    }
  });
}

// The inputs of AttentionRow, the results of `attention`, dy[B,L,N,D]
// -> dquery, dkey, dvalue, and with a bias dscore[B,N,T,L]
template <class T>
void attention_backward(const Call& call) {
  const T *query = call.in<T>(0), *key = call.in<T>(1), *value = call.in<T>(2);
  const T *y = call.in<T>(7), *dy = call.in<T>(9);
  const float* statistics = call.in<float>(8);
  T *dquery = call.out<T>(0), *dkey = call.out<T>(1), *dvalue = call.out<T>(2);
  call.threads.each(call.size(0, 0), [&](Index row) {
    thread_local Scratch scratch[10];
    Scratch* own = scratch;
    const AttentionRow<T> h(call, row);
    Ahead ahead = next_row<T>(call, row, {0, 1, 2, 7, 9});
    const Index keys = h.keys, padded = keys + kKeys, D = h.D, size = padded * kQueries;
    float *dscore_words = own[0].floats(3 * size), scales[kQueries];
    T *shares = reinterpret_cast<T*>(dscore_words + size), *dscores = shares + size;
    float *dk = own[1].floats(2 * padded * h.width), *dv = dk + padded * h.width;
    float* dbias = h.bias ? call.out<float>(3) + row * h.N * keys * h.L : nullptr;
    if (dbias) std::fill_n(dbias, h.N * keys * h.L, 0.f);
    std::fill_n(scales, kQueries, h.scale);

    for (Index key_head = 0; key_head < h.key_heads; ++key_head) {
      auto k = along<T>(h.by_key(key, key_head), keys, D, own[2], padded);
      auto k_across = across<T, kLanes>(h.by_key(key, key_head), keys, D, own[3], padded);
      auto v = along<T>(h.by_key(value, key_head), keys, D, own[4], padded);
      std::fill_n(dk, 2 * padded * h.width, 0.f);
      h.each_block(key_head, [&](Index head, Index first, Index count) {
        auto q_rows = h.by_query(query, head, first), dy_rows = h.by_query(dy, head, first);
        auto q = flipped<T, kQueries>(q_rows, count, D, own[5]);
        auto dresult = flipped<T, kQueries>(dy_rows, count, D, own[6]);
        auto result = flipped<T, kQueries>(h.by_query(y, head, first), count, D, own[7]);
        for (Index j = 0; j < kQueries; j += kLanes) {
          auto scores = h.scores(k, q.from(0, j), head, first + j);
          Floats shift = load(statistics + h.statistics(head, first + j));
          Floats inverse = load(statistics + h.statistics(head, first + j) + kLanes);
          Floats sees_any = shift > kHidden ? splat(1) : Floats{};
          // The mean of the shares' gradients. As in FlashAttention, it has the result's rounding.
          Floats mean{};
          for (Index w = 0; w < h.words; ++w) {
            auto word = [&](Matrix<float> m) { return (Words)load(m.from(w, j).data); };
            mean = multiply_add<T>(mean, word(result), word(dresult));
          }
          h.spans[first / kQueries].each_tile([&](Index t) INLINE {
            Floats x[kKeys][1], dx[kKeys][1] = {};
            ahead.fetch(7);
            scores(t, x);
            add_products<T>(dx, v.from(t, 0), dresult.from(0, j), h.words);
            const bool drops = h.dropout;
            unrolled<kKeys>([&](int r) INLINE {
              Floats share = exponential<T>(x[r][0] - shift) * inverse, kept = share;
              if (drops) kept *= h.of_scores(h.dropout, head, t + r, first + j);
              dx[r][0] = (kept * dx[r][0] - share * mean) * sees_any;
              store(shares + (t + r) * kQueries + j, kept);
              store(dscores + (t + r) * kQueries + j, dx[r][0]);
            });
            store_keys<T>(dscore_words + j, t, dx);
            if (!dbias) return;
            unrolled<kKeys>([&](int r) INLINE {
              float* place = dbias + (head * keys + t + r) * h.L + first + j;
              store(place, dx[r][0], t + r < keys ? count - j : 0);
            });
          });
        }
        h.mix_queries(shares, across<T, kLanes>(dy_rows, count, D, own[8], kQueries), first, dv);
        h.mix_queries(dscores, across<T, kLanes>(q_rows, count, D, own[9], kQueries), first, dk);
        h.mix_keys(dscore_words, k_across, first, scales, h.by_query(dquery, head, first));
      });
      for (Index t = 0; t < keys; ++t) {
        for (Index d = 0, at = t * h.width; d < D; d += kLanes) {
          store(h.by_key(dkey, key_head)(t) + d, load(dk + at + d) * h.scale, D - d);
          store(h.by_key(dvalue, key_head)(t) + d, load(dv + at + d), D - d);
        }
      }
    }
  });
}
