// The product of a few rows with one panel of a packed weight.
//
// A weight is a series of panels [word, kTileColumns]. A word holds terms of the sum: one
// float32, two neighbouring bfloat16, or four int8 that lie kLanes apart, which spares a shuffle.
// A row's result does not depend on the other rows.
#pragma once

#include <cmath>

#include "multiply.h"

// Activations become unsigned integers up to this, so that all processors give the same text.
// One without VNNI adds pairs of products in 16 bits, which one more bit would overflow.
constexpr float kLevels = 127;

// Adds the four products of unsigned bytes of `a` and signed bytes of `b` in each lane.
inline Ints multiply_add_bytes(Ints sum, Words a, Words b) {
#if defined(__AVX512VNNI__)
  asm("vpdpbusd %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
#elif defined(__AVXVNNI__)
  asm("%{vex%} vpdpbusd %2, %1, %0" : "+x"(sum) : "x"(a), "x"(b));
#elif defined(__AVX512BW__) || (defined(__AVX2__) && !defined(__AVX512F__))
  static constexpr Words kOnes = Words{} + 0x10001;
  Words pairs;
  asm("vpmaddubsw %3, %2, %1; vpmaddwd %4, %1, %1; vpaddd %1, %0, %0"
      : "+v"(sum), "=&v"(pairs)
      : "v"(a), "v"(b), "m"(kOnes));
#else
  for (int shift = 0; shift < 32; shift += 8) {
    sum += (Ints)(a << shift >> 24) * ((Ints)(b << shift) >> 24);
  }
#endif
  return sum;
}

// What clipping took from an activation, and where its weights lie in a panel.
struct Outlier {
  float excess;
  int32_t word, shift;  // which brings their byte to the top
};

// One row of a product. With int8, an activation is `low + step * integer`, plus any excess.
struct Row {
  const float* words;
  float* result;
  float low, step;
  int outliers;
  Outlier outlier[kLanes];
};

// An LLM's rows have a few values far beyond the rest, which would take all the levels (Dettmers et
// al. 2022). The largest of each lane may become an outlier. Returns the bound on the others.
inline float find_outliers(const float* x, Index depth, Row& row) {
  Floats first{}, second{};
  Ints place{};
  for (Index k = 0; k < depth; k += kLanes) {
    Floats value = load(x + k, depth - k), size = maximum(value, -value);
    Ints is_first = size > first;
    second = is_first ? first : maximum(second, size);
    first = is_first ? size : first;
    place = is_first ? Ints{} + int32_t(k / kLanes) : place;
  }
  float bound = largest_lane(second);
  bound = std::max(bound, largest_lane(first > 1.25f * bound ? Floats{} : first));
  for (int lane = 0; lane < kLanes; ++lane) {
    if (!(first[lane] > bound)) continue;
    float excess = std::copysign(first[lane] - bound, x[place[lane] * kLanes + lane]);
    int32_t word = place[lane] / 4 * kLanes + lane, byte = place[lane] % 4;
    row.outlier[row.outliers++] = {excess, word, 24 - 8 * byte};
  }
  return bound;
}

template <class T>
void make_words(const float* x, Index depth, float* words, Row& row, bool outliers) {
  row.words = words;
  if constexpr (std::is_same_v<T, Bfloat16>) {
    for (Index k = 0; k < depth; k += 2 * kLanes) {
      store(words + k / 2, words_along<Bfloat16>(x + k, depth - k));
    }
  } else {
    Floats bound = splat(outliers ? find_outliers(x, depth, row) : INFINITY);
    Floats highest{}, lowest_negated{};
    auto clipped = [&](Index k) {
      return -maximum(-maximum(load(x + k, depth - k), -bound), -bound);
    };
    for (Index k = 0; k < depth; k += kLanes) {
      Floats value = clipped(k);
      highest = maximum(highest, value);
      lowest_negated = maximum(lowest_negated, -value);
    }
    float low = -largest_lane(lowest_negated), range = largest_lane(highest) - low;
    float factor = range > 0 ? kLevels / range : 0;
    for (Index k = 0; k < depth; k += 4 * kLanes) {
      Words level[4];
#pragma GCC unroll 4
      for (Index i = 0; i < 4; ++i) {
        Floats value = clipped(k + i * kLanes);
        level[i] = (Words) __builtin_convertvector((value - low) * factor + 0.5f, Ints);
      }
      store(words + k / 4, (Floats)(level[0] | level[1] << 8 | level[2] << 16 | level[3] << 24));
    }
    row.low = low;
    row.step = range / kLevels;
  }
}

struct Panel {
  const float* words;
  const float *scale, *total;  // of each column's integers
  Index depth;                 // in words
  Index column, columns;       // its first, and how many there are from there on
  float floor;                 // of the results: 0 for a ReLU
};

// Meanwhile it asks for `ahead`, one cache line every `pace` bytes.
template <class T, int Rows>
void multiply_panel(const Panel panel, const Row* rows, const char* ahead, Index pace) {
  constexpr bool is_int8 = std::is_same_v<T, int8_t>;
  std::conditional_t<is_int8, Ints, Floats> sums[Rows][kTileVectors] = {};
  const float *a[Rows], *b = panel.words;
#pragma GCC unroll 6
  for (int r = 0; r < Rows; ++r) {
    a[r] = rows[r].words;
    __builtin_prefetch(rows[r].result + panel.column, 1, 3);
  }
#pragma GCC unroll 4
  for (Index k = 0, depth = panel.depth; k < depth; ++k, b += kTileColumns, ahead += pace) {
    __builtin_prefetch(ahead, 0, 2);
    Words right[kTileVectors];
#pragma GCC unroll 4
    for (int v = 0; v < kTileVectors; ++v) right[v] = (Words)load(b + v * kLanes);
#pragma GCC unroll 6
    for (int r = 0; r < Rows; ++r) {
      Words left = broadcast(a[r] + k);
#pragma GCC unroll 4
      for (int v = 0; v < kTileVectors; ++v) {
        if constexpr (is_int8) {
          sums[r][v] = multiply_add_bytes(sums[r][v], left, right[v]);
        } else {
          sums[r][v] = multiply_add<T>(sums[r][v], left, right[v]);
        }
      }
    }
  }
  auto finish = [&](auto is_whole) {
#pragma GCC unroll 24
    for (int i = 0; i < Rows * kTileVectors; ++i) {
      int r = i / kTileVectors, j = i % kTileVectors * kLanes;
      Floats y = __builtin_convertvector(sums[r][i % kTileVectors], Floats);
      if constexpr (is_int8) {
        y = y * rows[r].step + load(panel.total + j) * rows[r].low;
        for (const Outlier *o = rows[r].outlier, *end = o + rows[r].outliers; o < end; ++o) {
          Words word = (Words)load(panel.words + o->word * kTileColumns + j);
          y += o->excess * __builtin_convertvector((Ints)(word << o->shift) >> 24, Floats);
        }
        y *= load(panel.scale + j);
      }
      y = maximum(y, splat(panel.floor));
      store(rows[r].result + panel.column + j, y, is_whole ? kLanes : panel.columns - j);
    }
  };
  panel.columns >= kTileColumns ? finish(std::true_type{}) : finish(std::false_type{});
}

template <class T, int... I>
constexpr auto panel_functions(std::integer_sequence<int, I...>) {
  return std::array{multiply_panel<T, I + 1>...};
}

// The rows' tiles share the work of fetching the next panel, which lies right behind this one.
template <class T>
void multiply_rows(const Panel& panel, const Row* rows, Index count) {
  static constexpr auto functions =
      panel_functions<T>(std::make_integer_sequence<int, kTileRows>{});
  Index tiles = ceil_div(count, kTileRows), pace = ceil_div(4 * kTileColumns, tiles);
  auto ahead = reinterpret_cast<const char*>(panel.words + panel.depth * kTileColumns);
  for (Index i = 0; i < tiles; ++i, ahead += pace * panel.depth) {
    Index begin = i * count / tiles, end = (i + 1) * count / tiles;
    functions[end - begin - 1](panel, rows + begin, ahead, pace);
  }
}
