// Intel's matrix unit, AMX, which multiplies squares of 16 by 16 words of bfloat16.
#pragma once

#include "words.h"

// The build defines AMX if Linux lets the process use it.
#if defined(AMX) && defined(__AMX_BF16__) && defined(__AVX512F__)
template <class T>
constexpr bool kUsesAmx = !std::is_same_v<T, float>;
#else
template <class T>
constexpr bool kUsesAmx = false;
#endif

constexpr Index kAmxSize = 32;  // rows and columns of a tile of sums, which is four squares

// How many words a product reads for a sum of `depth` elements.
template <class T>
Index padded_words(Index depth) {
  return round_up(ceil_div(depth, kPerWord<T>), kUsesAmx<T> ? kLanes : 1);
}

// Before each product, as another library may have used the unit on this thread.
inline void configure_amx() {
  static constexpr struct {
    uint8_t palette = 1, reserved[15] = {};
    uint16_t bytes[16] = {64, 64, 64, 64, 64, 64, 64, 64};
    uint8_t rows[16] = {16, 16, 16, 16, 16, 16, 16, 16};
  } kShapes;
  asm volatile("ldtilecfg %0" : : "m"(kShapes));
}

template <int Register>
INLINE inline void load_square(Matrix<float> m) {
#if defined(__SANITIZE_ADDRESS__)  // which cannot see into assembly
  volatile float last = *m.from(kLanes - 1, kLanes - 1).data;
#endif
  asm volatile("tileloadd (%0,%1,4), %%tmm%c2"
               :
               : "r"(m.data), "r"(m.row_stride), "i"(Register)
               : "memory");
}

template <int Register>
INLINE inline void store_square(float* to, Index stride) {
  asm volatile("tilestored %%tmm%c2, (%0,%1,4)" : : "r"(to), "r"(stride), "i"(Register) : "memory");
}

// Writes or `adds` a tile of a b. Both lie by rows, with zeros up to a multiple of 16 `words`.
inline void multiply_amx(Matrix<float> a, Matrix<float> b, Index words, float* sums, Index stride,
                         bool adds, Fetch fetch) {
  float* lower = sums + kLanes * stride;
  if (adds) {
    load_square<0>({sums, stride});
    load_square<1>({sums + kLanes, stride});
    load_square<2>({lower, stride});
    load_square<3>({lower + kLanes, stride});
  } else {
    asm volatile("tilezero %tmm0; tilezero %tmm1; tilezero %tmm2; tilezero %tmm3");
  }
  for (Index w = 0; w < words; w += kLanes) {
    load_square<4>(a.from(0, w));
    load_square<6>(b.from(w, 0));
    asm volatile("tdpbf16ps %tmm6, %tmm4, %tmm0");
    load_square<7>(b.from(w, kLanes));
    asm volatile("tdpbf16ps %tmm7, %tmm4, %tmm1");
    load_square<5>(a.from(kLanes, w));
    asm volatile("tdpbf16ps %tmm6, %tmm5, %tmm2; tdpbf16ps %tmm7, %tmm5, %tmm3");
    for (int i = 0; i < kLanes; ++i) {
      __builtin_prefetch(std::exchange(fetch.next, fetch.next + fetch.pace), 0, 2);
    }
  }
  store_square<0>(sums, stride);
  store_square<1>(sums + kLanes, stride);
  store_square<2>(lower, stride);
  store_square<3>(lower + kLanes, stride);
}

// The words of a left operand that lies by columns, by rows and in whole tiles.
template <class T>
Matrix<float> by_rows(Matrix<T> a, Index rows, Index depth, Scratch& scratch) {
  Index words = ceil_div(depth, kPerWord<T>), stride = (ceil_div(words, kLanes) | 1) * kLanes;
  float* to = scratch.floats(round_up(rows, kAmxSize) * stride);
  for (Index w = 0; w < words; w += kLanes) {
    for (Index i = 0; i < rows; i += kLanes) {
      Floats square[kLanes];
      unrolled<kLanes>([&](int n) INLINE {
        Index k = (w + n) * kPerWord<T>;
        square[n] = words_across<T>(a.from(i, k).transposed(), rows - i, depth - k);
      });
      transpose(square);
      unrolled<kLanes>([&](int n) INLINE { store(to + (i + n) * stride + w, square[n]); });
    }
  }
  return {to, stride};
}
