// Products work on words of 32 bits: one float32, or two bfloat16 that are neighbours along the
// sum. Bfloat16Pair is words that are made already. Sums are in float32.
#pragma once

#include <optional>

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

template <class T>
constexpr Index kPerWord = 4 / sizeof(T);

template <class T>
INLINE inline Floats multiply_add(Floats sum, Words a, Words b) {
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

// A vector of words from a run along the sum, of which `count` elements are left.
template <class T, class Stored>
INLINE inline Floats words_along(const Stored* from, Index count) {
  if constexpr (std::is_same_v<T, Stored>) {
    return read<Floats>(from, count);
  } else {
    return side_by_side(load(from, count), load(from + kLanes, count - kLanes));
  }
}

// A vector with one word of each of the first `columns` columns. `depth` rows are left.
template <class T, class Stored>
INLINE inline Floats words_across(Matrix<Stored> m, Index columns, Index depth) {
  if constexpr (kPerWord<T> == 1) {
    return read<Floats>(m.data, depth > 0 ? columns : 0);
  } else {
    Index first = depth > 0 ? columns : 0, second = depth > 1 ? columns : 0;
    if constexpr (std::is_same_v<Stored, float>) {
      return pairs(load(m.data, first), load(m.data + m.row_stride, second));
    } else {
      return pairs(read<HalfWords>(m.data, first), read<HalfWords>(m.data + m.row_stride, second));
    }
  }
}

// Writes the words of one or two rows, for `columns` columns and then zeros up to `padded`.
template <class T, class Stored>
INLINE inline void store_across(float* words, Matrix<Stored> m, Index columns, Index depth,
                                Index padded) {
  Index j = 0;
  for (; depth >= kPerWord<T> && j + kLanes <= columns; j += kLanes) {
    store(words + j, words_across<T>(Matrix<Stored>{m.data + j, m.row_stride}, kLanes, 2));
  }
  for (; j < padded; j += kLanes) {
    store(words + j, words_across<T>(Matrix<Stored>{m.data + j, m.row_stride}, columns - j, depth));
  }
}

// Asks for `count` elements, which the processor would notice too late.
template <class T>
INLINE inline void prefetch(const T* data, Index count) {
  for (Index i = 0; i < count; i += kLine / sizeof(T)) __builtin_prefetch(data + i, 0, 2);
}

// What a tile fetches while it multiplies: one cache line for each word, `pace` bytes apart.
struct Fetch {
  const char* next;
  Index pace;
};

// A vector that is used several times. GCC would rather load it again for each use.
INLINE inline Words in_register(const float* from) {
  Words words = (Words)load(from);
#if defined(__AVX2__)
  asm("" : "+v"(words));
#endif
  return words;
}

// A tile of the product of two matrices of at least one word.
template <class T, int Rows, int Vectors>
INLINE inline void add_products(Floats (&sums)[Rows][Vectors], Matrix<float> a, Matrix<float> b,
                                Index words, std::optional<Fetch> fetch = {}) {
  do {
    if (fetch) __builtin_prefetch(std::exchange(fetch->next, fetch->next + fetch->pace), 0, 2);
    Words right[Vectors];
    unrolled<Vectors>([&](int v) INLINE { right[v] = in_register(b.data + v * kLanes); });
    unrolled<Rows>([&](int r) INLINE {
      Words left = broadcast(a.data + r * a.row_stride);
      unrolled<Vectors>([&](int v) INLINE {
        sums[r][v] = multiply_add<T>(sums[r][v], left, right[v]);
      });
    });
    a.data += a.column_stride;
    b.data += b.row_stride;
  } while (--words);
}
