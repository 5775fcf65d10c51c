// The product of two matrices on one thread, in blocks that stay in its caches.
// The left operand's type decides what the words are.
#pragma once

#include <array>

#include "amx.h"

// A tile's sums fill the registers: 24 of 32, or 12 of 16.
constexpr int kTileRows = 6;
constexpr int kTileVectors = kRegisters / 8;
constexpr Index kTileColumns = kTileVectors * kLanes;
constexpr Index kBlockRows = 96;          // whole tiles, and whole vectors
constexpr Index kBlockDepth = 512;        // words
constexpr Index kBlockWords = 512 * 256;  // of the right operand, which stays in the L2 cache
constexpr Index kNearStride = 128;        // rows further apart than this evict each other

template <class T>
constexpr Index kTileHeight = kUsesAmx<T> ? kAmxSize : kTileRows;

// A tile of a result, in the cache.
struct Sums {
  const float* data;  // [rows,kTileColumns]
  Index row, column, rows, columns;

  // Calls `take(row, column, vector, how many columns are left)` along the tile's row `r`.
  template <class Take>
  INLINE void each_of_row(Index r, Take take) const {
    const Sums own = *this;  // or every store would make the compiler read it again
    const float* sums = own.data + r * kTileColumns;
    if (own.columns == kTileColumns) {
      return unrolled<kTileVectors>([&](int v) INLINE {
        take(own.row + r, own.column + v * kLanes, load(sums + v * kLanes), kLanes);
      });
    }
    for (Index j = 0; j < own.columns; j += kLanes) {
      take(own.row + r, own.column + j, load(sums + j), own.columns - j);
    }
  }

  template <class Take>
  INLINE void each(Take take) const {
    const Sums own = *this;
    for (Index r = 0; r < own.rows; ++r) own.each_of_row(r, take);
  }
};

using Finish = std::function<void(const Sums&)>;

struct Tile {
  Matrix<float> a, b;  // words
  Index depth;
  float* sums;  // [kTileHeight,kTileColumns]
  bool add;
  Fetch fetch;
};

template <class T, int Rows, int Vectors>
void multiply_tile(const Tile& tile) {
  Floats sums[Rows][Vectors] = {};
  auto each = [&, to = tile.sums](auto body) INLINE {
    unrolled<Rows * Vectors>([&](int i) INLINE {
      int r = i / Vectors, v = i % Vectors;
      body(sums[r][v], to + r * kTileColumns + v * kLanes);
    });
  };
  if (tile.add) each([](Floats& sum, float* place) INLINE { sum = load(place); });
  if (tile.depth) add_products<T>(sums, tile.a, tile.b, tile.depth, tile.fetch);
  each([](Floats sum, float* place) INLINE { store(place, sum); });
}

template <class T, int... I>
constexpr auto tile_functions(std::integer_sequence<int, I...>) {
  return std::array{multiply_tile<T, I / kTileVectors + 1, I % kTileVectors + 1>...};
}

template <class T>
void run_tile(const Tile& tile, Index rows, Index columns) {
  if constexpr (kUsesAmx<T>) {
    for (Index j = 0; j < columns; j += kAmxSize) {
      multiply_amx(tile.a, tile.b.from(0, j), tile.depth, tile.sums + j, kTileColumns, tile.add,
                   tile.fetch);
    }
  } else {
    using Word = std::conditional_t<std::is_same_v<T, float>, float, Bfloat16Pair>;
    static constexpr auto functions =
        tile_functions<Word>(std::make_integer_sequence<int, kTileRows * kTileVectors>{});
    functions[(rows - 1) * kTileVectors + (columns - 1) / kLanes](tile);
  }
}

// Packs `b` as one panel for each tile's columns: [panel, word, kTileColumns].
template <class T, class Stored>
void pack_right(Matrix<Stored> b, Index columns, Index depth, float* packed) {
  Index words = padded_words<T>(depth);
  auto place = [&](Index word, Index column) {
    return packed + (column / kTileColumns * words + word) * kTileColumns + column % kTileColumns;
  };
  if (b.column_stride == 1) {
    for (Index w = 0, k = 0; w < words; ++w, k += kPerWord<T>) {
      for (Index j = 0; j < columns; j += kTileColumns) {
        Index own = std::min(kTileColumns, columns - j);
        for (Index n = 0; n < kPerWord<T>; ++n) prefetch(b.from(k + n + 8, j).data, own);
        store_across<T>(place(w, j), b.from(k, j), own, depth - k, own);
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

// At most kBlockRows rows of a left operand, as words: where they lie if that will do, or copied.
template <class T>
Matrix<float> left_block(Matrix<T> a, Index rows, Index depth) {
  bool has_words = kPerWord<T> == 1
                       ? a.column_stride <= kNearStride
                       : a.column_stride == 1 && a.row_stride % 2 == 0 && depth % 2 == 0;
  if (kUsesAmx<T>) {  // which reads whole tiles, by rows
    has_words &= a.column_stride == 1 && rows % kAmxSize == 0;
    has_words &= depth == padded_words<T>(depth) * kPerWord<T>;
  }
  if (has_words) {
    return {reinterpret_cast<const float*>(a.data), a.row_stride / kPerWord<T>, a.column_stride};
  }
  constexpr Index stride = kBlockDepth + kLanes;
  thread_local Scratch scratch;
  if (kUsesAmx<T> && a.column_stride != 1) return by_rows(a, rows, depth, scratch);
  float* packed = scratch.floats(kBlockRows * stride);
  Index words = ceil_div(depth, kPerWord<T>);
  if (a.column_stride == 1) {
    for (Index i = 0; i < rows; ++i) {
      for (Index w = 0, k = 0; w < words; w += kLanes, k += kLanes * kPerWord<T>) {
        store(packed + i * stride + w, words_along<T>(a.from(i, k).data, depth - k));
      }
    }
    return {packed, stride};
  }
  for (Index w = 0, k = 0; w < words; ++w, k += kPerWord<T>) {
    prefetch(a.from(0, k + 16).data, rows);
    if (kPerWord<T> > 1) prefetch(a.from(0, k + 17).data, rows);
    store_across<T>(packed + w * kRunStride, a.from(0, k).transposed(), rows, depth - k, rows);
  }
  return {packed, 1, kRunStride};
}

// What the tiles at `row` of a block fetch of the left operand, which is given from the block's
// corner. The processor would notice neither short rows nor strides in time.
template <class T>
Fetch left_fetch(Matrix<T> a, Index row) {
  auto bytes = [](Matrix<T> m) { return reinterpret_cast<const char*>(m.data); };
  if (a.column_stride == 1) {  // the tile after the next, if the rows adjoin
    return {bytes(a.from(row + 2 * kTileHeight<T>, 0)), kTileHeight<T> * sizeof(float)};
  }
  // A line of each column of the next block.
  Index number = row / kTileHeight<T>;
  Index line = std::min(number / kPerWord<T>, kBlockRows * Index{sizeof(T)} / kLine);
  Index pace = a.column_stride * sizeof(float);
  return {bytes(a.from(kBlockRows, number % kPerWord<T>)) + line * kLine, pace};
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

// Gives each tile of a b to `finish`.
template <class T, class Stored>
void multiply(Matrix<T> a, Matrix<Stored> b, Sizes sizes, const Finish& finish) {
  constexpr Index kHeight = kTileHeight<T>, kTileSize = kHeight * kTileColumns;
  if constexpr (kUsesAmx<T>) configure_amx();
  thread_local Scratch scratch[2];
  auto [rows, columns, depth] = sizes;
  Index width = block_columns(a, columns, depth), step = block_depth(a, depth);
  Index steps = std::max<Index>(ceil_div(depth, step), 1);
  bool in_place = kPerWord<T> == 1 && !kUsesAmx<T> && b.column_stride == 1 &&
                  columns % kLanes == 0 && b.row_stride <= kNearStride;
  float* packed = in_place ? nullptr : scratch[0].floats(width * step);
  // Tiles wait here for the next block of the sum. If there is none, they all take one place.
  float* tiles = scratch[1].floats(steps > 1 ? round_up(rows, kHeight) * width : kTileSize);

  for (Index j = 0; j < columns; j += width) {
    Index own_columns = std::min(width, columns - j);
    for (Index s = 0; s < steps; ++s) {
      Index k = s * step, own_depth = std::min(depth - k, step);
      Index words = padded_words<T>(own_depth);
      if (!in_place) pack_right<T>(b.from(k, j), own_columns, own_depth, packed);
      auto right = in_place ? reinterpret_cast<const float*>(b.from(k, j).data) : packed;
      Index panel_stride = in_place ? 1 : words, b_stride = in_place ? b.row_stride : kTileColumns;

      float* sums = tiles;
      for (Index i = 0; i < rows; i += kBlockRows) {
        Index own_rows = std::min(kBlockRows, rows - i);
        Matrix<float> left = left_block(a.from(i, k), own_rows, own_depth);
        for (Index r = 0; r < own_rows; r += kHeight) {
          Fetch fetch = left_fetch(a.from(i, k), r);
          Index tile_rows = std::min(kHeight, own_rows - r);
          for (Index p = 0; p < own_columns; p += kTileColumns) {
            Index tile_columns = std::min(kTileColumns, own_columns - p);
            Matrix<float> panel{right + p * panel_stride, b_stride};
            Tile tile{left.from(r, 0), panel, words, sums, s > 0, fetch};
            run_tile<T>(tile, tile_rows, tile_columns);
            if (s == steps - 1) finish({sums, i + r, j + p, tile_rows, tile_columns});
            if (steps > 1) sums += kTileSize;
          }
        }
      }
    }
  }
}
