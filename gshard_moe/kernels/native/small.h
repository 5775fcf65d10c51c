// Products of matrices that fit the cache. Operands are padded with zeros to whole tiles, and
// each tile's sums go from the registers straight to the code that wants them.
//
// A matrix is given as a function from a row's number to its elements, so it may be gathered.
#pragma once

#include "amx.h"

constexpr Index kUnit = 2 * kLanes;  // whole tiles each way, and whole vectors of words

// An odd number of units, so that rows do not evict each other.
inline Index padded_stride(Index size, Index unit = kUnit) {
  return (ceil_div(size, unit) | 1) * unit;
}

template <class Stored>
auto rows_of(Stored* data, Index stride) {
  return [=](Index row) { return data + row * stride; };
}

// [row,word]: a left operand, for a sum along the rows. It has `padded` rows, or whole tiles.
template <class T, class Rows>
Matrix<float> along(Rows row, Index rows, Index depth, Scratch& scratch, Index padded = 0) {
  Index stride = padded_stride(ceil_div(depth, kPerWord<T>), kLanes);
  padded = std::max(padded, round_up(rows, kUsesAmx<T> ? kAmxSize : 8));
  float* words = scratch.floats(padded * stride);
  for (Index i = 0; i < rows; ++i) {
    auto from = row(i);
    for (Index w = 0, k = 0; k < depth; w += kLanes, k += kLanes * kPerWord<T>) {
      store(words + i * stride + w, words_along<T>(from + k, depth - k));
    }
  }
  for (Index i = rows * stride; i < padded * stride; i += kLanes) store(words + i, Floats{});
  return {words, stride};
}

// [word,column]: a right operand, for a sum across the rows. Transposed, it is a left one.
template <class T, Index Unit = kUnit, class Rows>
Matrix<float> across(Rows row, Index rows, Index columns, Scratch& scratch, Index padded = 0) {
  Index stride = padded_stride(columns, Unit), whole = round_up(columns, Unit);
  padded = std::max(rows, padded);
  Index size = (Unit == kUnit ? padded_words<T>(padded) : ceil_div(padded, kPerWord<T>)) * stride;
  float *words = scratch.floats(size), *to = words;
  for (Index i = 0; i < rows; i += kPerWord<T>, to += stride) {
    auto first = row(i);
    Matrix<std::decay_t<decltype(*first)>> pair{first, row(std::min(i + 1, rows - 1)) - first};
    store_across<T>(to, pair, columns, rows - i, whole);
  }
  for (; to < words + size; to += kLanes) store(to, Floats{});
  return {words, stride};
}

// Writes [word,row], in whole units each way: a right operand, for a sum along the rows.
template <class T, Index Unit = kUnit, class Rows>
Matrix<float> flip(Rows row, Index rows, Index depth, float* words) {
  Index stride = padded_stride(rows, Unit);
  for (Index i = 0; i < round_up(rows, Unit); i += kLanes) {
    for (Index w = 0, k = 0; k < round_up(depth, Unit); w += kLanes, k += kLanes * kPerWord<T>) {
      Floats square[kLanes];
      unrolled<kLanes>([&](int n) INLINE {
        square[n] = i + n < rows ? words_along<T>(row(i + n) + k, depth - k) : Floats{};
      });
      transpose(square);
      unrolled<kLanes>([&](int n) INLINE { store(words + (w + n) * stride + i, square[n]); });
    }
  }
  return {words, stride};
}

template <class T, Index Unit = kUnit, class Rows>
Matrix<float> flipped(Rows row, Index rows, Index depth, Scratch& scratch) {
  Index size = round_up(round_up(depth, Unit) / kPerWord<T>, kLanes) * padded_stride(rows, Unit);
  return flip<T, Unit>(row, rows, depth, scratch.floats(size));
}

// Memory that is needed next, and is fetched a little at a time while the processor multiplies.
class Ahead {
 public:
  template <class Element>
  void add(const Element* data, Index count) {
    auto begin = reinterpret_cast<const char*>(data);
    if (count_ < kRanges) ranges_[count_++] = {begin, begin + count * sizeof(Element)};
  }

  // The next cache lines. When all are taken, it gives one that is at hand.
  INLINE Fetch take(Index lines) {
    if (done_ == count_) return {reinterpret_cast<const char*>(this), 0};
    auto& [next, end] = ranges_[done_];
    const char* own = std::exchange(next, next + lines * kLine);
    done_ += next >= end;
    return {own, kLine};
  }

  INLINE void fetch(Index lines) {
    auto [own, pace] = take(lines);
    prefetch(own, lines * pace);
  }

 private:
  static constexpr int kRanges = 8;
  std::pair<const char*, const char*> ranges_[kRanges];
  int count_ = 0, done_ = 0;
};

// Calls `finish(row, column, sums)` for each pair of vectors of a b, padding included.
// `sizes.depth` counts elements.
template <class T, class Finish>
__attribute__((noinline)) void multiply_small(Matrix<float> a, Matrix<float> b, Sizes sizes,
                                              Ahead& ahead, const Finish finish) {
  constexpr int kRows = kUsesAmx<T> ? kAmxSize : kRegisters / 4;
  Index words = padded_words<T>(sizes.depth);
  if constexpr (kUsesAmx<T>) {
    thread_local Scratch scratch;
    if (a.column_stride != 1) a = by_rows(a, sizes.rows, words, scratch);
    configure_amx();
  }
  for (Index j = 0; j < sizes.columns; j += kUnit) {
    for (Index i = 0; i < sizes.rows; i += kRows) {
      if constexpr (kUsesAmx<T>) {
        Floats sums[kRows][2];
        auto* place = reinterpret_cast<float*>(sums);
        multiply_amx(a.from(i, 0), b.from(0, j), words, place, kUnit, false, ahead.take(words));
        for (int r = 0; r < kRows; ++r) finish(i + r, j, sums[r][0], sums[r][1]);
      } else {
        Floats sums[kRows][2] = {};
        add_products<T>(sums, a.from(i, 0), b.from(0, j), words, ahead.take(words));
        unrolled<kRows>([&](int r) INLINE { finish(i + r, j, sums[r][0], sums[r][1]); });
      }
    }
  }
}

// Two vectors as one run of elements, of which `count` are wanted.
INLINE inline void store_both(float* to, Floats first, Floats second, Index count = kUnit) {
  store(to, first, count);
  store(to + kLanes, second, count - kLanes);
}

INLINE inline void store_both(Bfloat16* to, Floats first, Floats second, Index count = kUnit) {
  write(to, side_by_side(first, second), count);
}
