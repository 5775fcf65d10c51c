// The product of two matrices on one thread, in blocks that stay in its caches.
//
// It works on words of 32 bits: one float32, or two bfloat16 that are neighbours along the sum.
// The left operand's type decides which, and Bfloat16Pair is words that are made already. Sums are
// in float32.
#pragma once

#include <array>
#include <type_traits>

#include "call.h"

template <class T>
struct Matrix {
  const T* data;
  Index row_stride;
  Index column_stride = 1;  // one of the two strides is 1

  Matrix from(Index row, Index column) const {
    return {data + row * row_stride + column * column_stride, row_stride, column_stride};
  }
  Matrix transposed() const { return {data, column_stride, row_stride}; }
};

struct Sizes {
  Index rows, columns, depth;
};

// A tile's sums fill the registers: 24 of 32, or 12 of 16.
constexpr int kTileRows = 6;
#if defined(__AVX512F__) || defined(__aarch64__)
constexpr int kTileVectors = 4;
#else
constexpr int kTileVectors = 2;
#endif
constexpr Index kTileColumns = kTileVectors * kLanes;
constexpr Index kBlockRows = 96;          // whole tiles, and whole vectors
constexpr Index kBlockDepth = 512;        // words
constexpr Index kBlockWords = 512 * 256;  // of the right operand, which stays in the L2 cache
constexpr Index kNearStride = 128;        // rows further apart than this evict each other

template <class T>
constexpr Index kPerWord = 4 / sizeof(T);

template <class T>
Floats multiply_add(Floats sum, Words a, Words b) {
  if constexpr (std::is_same_v<T, float>) {
    return sum + (Floats)a * (Floats)b;
  } else {
#if defined(__AVX512BF16__)
    asm("vdpbf16ps %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
    return sum;
#else
    sum += (Floats)(a & 0xFFFF0000) * (Floats)(b & 0xFFFF0000);
    return sum + (Floats)(a << 16) * (Floats)(b << 16);
#endif
  }
}

struct Tile {
  Matrix<float> a;  // words, as is `b`
  const float* b;
  Index b_stride, depth;
  float* c;
  Index c_stride, columns;
  bool add;
};

template <class T, int Rows, int Vectors>
void multiply_tile(const Tile& tile) {
  Floats sums[Rows][Vectors] = {};
  const float *a = tile.a.data, *b = tile.b;
#pragma GCC unroll 24
  for (int i = 0; i < Rows * Vectors; ++i) {
    __builtin_prefetch(tile.c + i / Vectors * tile.c_stride + i % Vectors * kLanes, 1, 3);
  }
#pragma GCC unroll 4
  for (Index k = tile.depth; k > 0; --k, a += tile.a.column_stride, b += tile.b_stride) {
    Words right[Vectors];
#pragma GCC unroll 4
    for (int v = 0; v < Vectors; ++v) right[v] = (Words)load(b + v * kLanes);
#pragma GCC unroll 6
    for (int r = 0; r < Rows; ++r) {
      Words left = Words{} + read<uint32_t>(a + r * tile.a.row_stride, 1);
#pragma GCC unroll 4
      for (int v = 0; v < Vectors; ++v) sums[r][v] = multiply_add<T>(sums[r][v], left, right[v]);
    }
  }
  float* const c = tile.c;
  const Index c_stride = tile.c_stride;
  const bool add = tile.add;
#pragma GCC unroll 6
  for (int r = 0; r < Rows; ++r) {
#pragma GCC unroll 4
    for (int v = 0; v < Vectors; ++v) {
      float* place = c + r * c_stride + v * kLanes;
      store(place, add ? sums[r][v] + load(place) : sums[r][v]);
    }
  }
}

template <class T, int... I>
constexpr auto tile_functions(std::integer_sequence<int, I...>) {
  return std::array{multiply_tile<T, I / kTileVectors + 1, I % kTileVectors + 1>...};
}

template <class T>
void run_tile(Tile tile, Index rows) {
  using Word = std::conditional_t<std::is_same_v<T, float>, float, Bfloat16Pair>;
  static constexpr auto functions =
      tile_functions<Word>(std::make_integer_sequence<int, kTileRows * kTileVectors>{});
  auto function = functions[(rows - 1) * kTileVectors + (tile.columns - 1) / kLanes];
  if (tile.columns % kLanes == 0) return function(tile);

  // Its last vector would overrun the row.
  float whole[kTileRows][kTileColumns] = {};
  float* c = std::exchange(tile.c, whole[0]);
  Index c_stride = std::exchange(tile.c_stride, kTileColumns);
  for (Index r = 0; tile.add && r < rows; ++r) copy(c + r * c_stride, whole[r], tile.columns);
  function(tile);
  for (Index r = 0; r < rows; ++r) copy(whole[r], c + r * c_stride, tile.columns);
}

// A vector of words from a run along the sum, of which `count` elements are left.
template <class T, class Stored>
Floats words_along(const Stored* from, Index count) {
  if constexpr (std::is_same_v<T, Stored>) {
    return read<Floats>(from, count);
  } else {
    return side_by_side(load(from, count), load(from + kLanes, count - kLanes));
  }
}

// A vector with one word of each of the first `columns` columns. `depth` rows are left.
template <class T, class Stored>
Floats words_across(Matrix<Stored> m, Index columns, Index depth) {
  if constexpr (kPerWord<T> == 1) {
    return read<Floats>(m.data, depth > 0 ? columns : 0);
  } else {
    return pairs(load_rounded(m.data, depth > 0 ? columns : 0),
                 load_rounded(m.data + m.row_stride, depth > 1 ? columns : 0));
  }
}

// Packs `b` as one panel for each tile's columns: [panel, word, kTileColumns].
template <class T, class Stored>
void pack_right(Matrix<Stored> b, Index columns, Index depth, float* packed) {
  Index words = ceil_div(depth, kPerWord<T>);
  auto place = [&](Index word, Index column) {
    return packed + (column / kTileColumns * words + word) * kTileColumns + column % kTileColumns;
  };
  if (b.column_stride == 1) {
    for (Index w = 0, k = 0; w < words; ++w, k += kPerWord<T>) {
      for (Index j = 0; j < columns; j += kLanes) {
        __builtin_prefetch(b.from(k + 8, j).data, 0, 2);
        store(place(w, j), words_across<T>(b.from(k, j), columns - j, depth - k));
      }
    }
    return;
  }
  for (Index j = 0; j < columns; j += kLanes) {
    for (Index w = 0, k = 0; w < words; w += kLanes, k += kLanes * kPerWord<T>) {
      Floats square[kLanes];
      for (Index i = 0; i < kLanes; ++i) {
        __builtin_prefetch(b.from(k, j + i + kLanes).data, 0, 2);
        square[i] = words_along<T>(b.from(k, j + i).data, j + i < columns ? depth - k : 0);
      }
      transpose(square);
      for (Index i = 0; i < std::min<Index>(kLanes, words - w); ++i) {
        store(place(w + i, j), square[i]);
      }
    }
  }
}

constexpr Index kRunStride = 112;  // holds a block's rows, in an odd number of cache lines

// At most kBlockRows rows of a left operand, as words.
struct LeftBlock {
  Matrix<float> first;  // the rows of the first tile
  Index tile_stride;

  Matrix<float> tile(Index i) const {
    return {first.data + i * tile_stride, first.row_stride, first.column_stride};
  }
};

// Where they lie if that will do, or else copied.
template <class T>
LeftBlock left_block(Matrix<T> a, Index rows, Index depth) {
  bool has_words = kPerWord<T> == 1
                       ? a.column_stride <= kNearStride
                       : a.column_stride == 1 && a.row_stride % 2 == 0 && depth % 2 == 0;
  if (has_words) {
    Index row_stride = a.row_stride / kPerWord<T>;
    return {{reinterpret_cast<const float*>(a.data), row_stride, a.column_stride},
            kTileRows * row_stride};
  }
  constexpr Index stride = kBlockDepth + kLanes, tile_stride = kTileRows * stride;
  thread_local Scratch scratch;
  float* packed = scratch.floats(kBlockRows * stride);
  Index words = ceil_div(depth, kPerWord<T>);
  if (a.column_stride == 1) {
    for (Index i = 0; i < rows; ++i) {
      for (Index w = 0, k = 0; w < words; w += kLanes, k += kLanes * kPerWord<T>) {
        store(packed + i * stride + w, words_along<T>(a.from(i, k).data, depth - k));
      }
    }
    return {{packed, stride}, tile_stride};
  }
  for (Index w = 0, k = 0; w < words; ++w, k += kPerWord<T>) {
    for (Index i = 0; i < rows; i += kLanes) {
      __builtin_prefetch(a.from(i, k + 8).data, 0, 2);
      Floats run = words_across<T>(a.from(i, k).transposed(), rows - i, depth - k);
      store(packed + w * kRunStride + i, run);
    }
  }
  return {{packed, 1, kRunStride}, kTileRows};
}

// Asks for the tile after the next. Short rows end before the processor would notice them.
template <class T>
void prefetch_rows(Matrix<T> a, Index depth) {
  for (Index r = 2 * kTileRows; r < 3 * kTileRows; ++r) {
    for (Index k = 0; k < depth; k += 64 / sizeof(T)) __builtin_prefetch(a.from(r, k).data, 0, 2);
  }
}

// How many elements of the sum make a block. A transposed operand is costly to pack, so its blocks
// are shallower, and then serve more columns.
template <class T>
Index block_depth(Matrix<T> a, Index depth) {
  Index most = (a.column_stride == 1 ? kBlockDepth : kBlockDepth / 2) * kPerWord<T>;
  Index blocks = std::max<Index>(ceil_div(depth, most), 1);
  return round_up(std::max<Index>(ceil_div(depth, blocks), 1), kLanes * kPerWord<T>);
}

template <class T>
Index block_columns(Matrix<T> a, Index columns, Index depth) {
  Index words = std::max<Index>(block_depth(a, depth) / kPerWord<T>, 128);
  Index blocks = std::max<Index>(ceil_div(columns, kBlockWords / words), 1);
  return round_up(std::max<Index>(ceil_div(columns, blocks), 1), kTileColumns);
}

// Told of rows [begin, end) of the result once they are complete, while they are in the cache.
using RowsDone = std::function<void(Index begin, Index end)>;

// c = a b, or with `add` c += a b.
template <class T, class Stored>
void multiply(Matrix<T> a, Matrix<Stored> b, float* c, Index c_stride, Sizes sizes,
              bool add = false, const RowsDone& done = nullptr) {
  thread_local Scratch scratch;
  auto [rows, columns, depth] = sizes;
  Index width = block_columns(a, columns, depth), step = block_depth(a, depth);
  Index steps = std::max<Index>(ceil_div(depth, step), 1);
  bool in_place = kPerWord<T> == 1 && b.column_stride == 1 && columns % kLanes == 0 &&
                  b.row_stride <= kNearStride;
  float* packed = in_place ? nullptr : scratch.floats(width * step);

  for (Index j = 0; j < columns; j += width) {
    Index own_columns = std::min(width, columns - j);
    for (Index s = 0; s < steps; ++s) {
      Index k = s * step, own_depth = std::min(depth - k, step);
      Index words = ceil_div(own_depth, kPerWord<T>);
      if (!in_place) pack_right<T>(b.from(k, j), own_columns, own_depth, packed);
      auto right = in_place ? reinterpret_cast<const float*>(b.from(k, j).data) : packed;
      Index panel_stride = in_place ? 1 : words, b_stride = in_place ? b.row_stride : kTileColumns;

      for (Index i = 0; i < rows; i += kBlockRows) {
        Index own_rows = std::min(kBlockRows, rows - i);
        LeftBlock left = left_block(a.from(i, k), own_rows, own_depth);
        for (Index r = 0; r < own_rows; r += kTileRows) {
          if (a.column_stride == 1 && own_depth <= 256) prefetch_rows(a.from(i + r, k), own_depth);
          Index tile_rows = std::min<Index>(kTileRows, own_rows - r);
          for (Index p = 0; p < own_columns; p += kTileColumns) {
            run_tile<T>({left.tile(r / kTileRows), right + p * panel_stride, b_stride, words,
                         c + (i + r) * c_stride + j + p, c_stride,
                         std::min(kTileColumns, own_columns - p), add || s > 0},
                        tile_rows);
          }
          if (done && s == steps - 1 && j + width >= columns) done(i + r, i + r + tile_rows);
        }
      }
    }
  }
}
