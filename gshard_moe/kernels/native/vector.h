// The processor's widest vectors, through the extensions that GCC and Clang share.
#pragma once

#include <algorithm>
#include <cstdint>
#include <cstring>
#include <utility>

using Index = int64_t;

#if defined(__AVX512F__)
constexpr int kLanes = 16;
#elif defined(__AVX2__)
constexpr int kLanes = 8;
#else
constexpr int kLanes = 4;
#endif

using Floats = float __attribute__((vector_size(4 * kLanes)));
using Ints = int32_t __attribute__((vector_size(4 * kLanes)));
using Words = uint32_t __attribute__((vector_size(4 * kLanes)));
using HalfWords = uint16_t __attribute__((vector_size(2 * kLanes)));

struct Bfloat16 {
  uint16_t bits;
};

// Two neighbours along a product's sum, as the processor multiplies them.
struct Bfloat16Pair {
  Bfloat16 first, second;
};

inline Index ceil_div(Index a, Index b) { return (a + b - 1) / b; }
inline Index round_up(Index a, Index b) { return ceil_div(a, b) * b; }

// Out of line, as the ends of rows are rare and would bloat every loop.
__attribute__((noinline)) inline void copy_bytes(void* to, const void* from, Index bytes) {
  std::memcpy(to, from, std::max<Index>(bytes, 0));
}

// The first `count` elements, or as many as fit. The other lanes are zero.
template <class Vector, class T>
Vector read(const T* from, Index count) {
  if (__builtin_expect(count * Index{sizeof(T)} < Index{sizeof(Vector)}, 0)) {
    Vector part{};
    copy_bytes(&part, from, count * Index{sizeof(T)});
    return part;
  }
  Vector whole;
  std::memcpy(&whole, from, sizeof whole);
  return whole;
}

template <class Vector, class T>
void write(T* to, Vector whole, Index count) {
  if (__builtin_expect(count * Index{sizeof(T)} < Index{sizeof(Vector)}, 0)) {
    Vector part = whole;
    return copy_bytes(to, &part, count * Index{sizeof(T)});
  }
  std::memcpy(static_cast<void*>(to), &whole, sizeof whole);
}

// Rounds to the nearest bfloat16. In assembly, as <immintrin.h> would slow the build.
inline HalfWords to_bfloat16(Floats x) {
#if defined(__AVX512BF16__)
  HalfWords rounded;
  asm("vcvtneps2bf16 %1, %0" : "=v"(rounded) : "v"(x));
  return rounded;
#else
  Words bits = (Words)x;
  Words rounded = (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16;
  return __builtin_convertvector(x == x ? rounded : Words{} + 0x7FC0, HalfWords);
#endif
}

// In one instruction, where GCC would make several of `__builtin_convertvector`.
inline Words widen(HalfWords x) {
#if defined(__AVX512F__)
  Words wide;
  asm("vpmovzxwd %1, %0" : "=v"(wide) : "vm"(x));
  return wide;
#else
  return __builtin_convertvector(x, Words);
#endif
}

// A Bfloat16Pair in each lane.
inline Floats pairs(HalfWords first, HalfWords second) {
  return (Floats)(widen(first) | widen(second) << 16);
}

// The lanes of `first` and then of `second`, as bfloat16.
inline Floats side_by_side(Floats first, Floats second) {
  Floats both;
#if defined(__AVX512BF16__)
  asm("vcvtne2ps2bf16 %1, %2, %0" : "=v"(both) : "v"(first), "v"(second));
#else
  HalfWords halves[] = {to_bfloat16(first), to_bfloat16(second)};
  std::memcpy(&both, halves, sizeof both);
#endif
  return both;
}

inline Floats load(const float* from, Index count = kLanes) { return read<Floats>(from, count); }

inline Floats load(const Bfloat16* from, Index count = kLanes) {
  return (Floats)(widen(read<HalfWords>(from, count)) << 16);
}

inline HalfWords load_rounded(const float* from, Index count) {
  return to_bfloat16(load(from, count));
}

inline HalfWords load_rounded(const Bfloat16* from, Index count) {
  return read<HalfWords>(from, count);
}

inline void store(float* to, Floats x, Index count = kLanes) { write(to, x, count); }

inline void store(Bfloat16* to, Floats x, Index count = kLanes) {
  write(to, to_bfloat16(x), count);
}

template <class From, class To>
void copy(const From* from, To* to, Index count) {
  for (Index i = 0; i < count; i += kLanes) store(to + i, load(from + i, count - i), count - i);
}

inline Floats splat(float x) { return x - Floats{}; }

// Keeps a NaN in `a`, so that a run that diverges is noticed.
inline Floats maximum(Floats a, Floats b) { return b > a ? b : a; }

inline Ints lane_numbers() {
  Ints numbers{};
  for (int i = 0; i < kLanes; ++i) numbers[i] = i;
  return numbers;
}

template <int Run, int Start, int... I>
Floats alternate_from(Floats a, Floats b, std::integer_sequence<int, I...>) {
#if defined(__clang__)
  return __builtin_shufflevector(a, b, (Start + (I & Run ? I - Run + kLanes : I))...);
#else
  return __builtin_shuffle(a, b, Ints{(Start + (I & Run ? I - Run + kLanes : I))...});
#endif
}

// The even (0) or odd (1) runs of lanes of `a` and `b`, in turns. Short runs stay within 128 bits,
// where AVX2 shuffles cheaply.
template <int Run, int Odd>
Floats alternate(Floats a, Floats b) {
  return alternate_from<Run, Odd * Run>(a, b, std::make_integer_sequence<int, kLanes>{});
}

template <int Run = kLanes / 2>
float sum_of_lanes(Floats x) {
  x += alternate<Run, 1>(x, x);
  if constexpr (Run > 1) return sum_of_lanes<Run / 2>(x);
  return x[0];
}

template <int Run = kLanes / 2>
float largest_lane(Floats x) {
  x = maximum(x, alternate<Run, 1>(x, x));
  if constexpr (Run > 1) return largest_lane<Run / 2>(x);
  return x[0];
}

// Swaps the two blocks off the diagonal, and then does the same within each block.
template <int Run = kLanes / 2>
__attribute__((always_inline)) inline void transpose(Floats (&rows)[kLanes]) {
#pragma GCC unroll 16
  for (int i = 0; i < kLanes; ++i) {
    if (i & Run) continue;
    Floats upper = rows[i], lower = rows[i + Run];
    rows[i] = alternate<Run, 0>(upper, lower);
    rows[i + Run] = alternate<Run, 1>(upper, lower);
  }
  if constexpr (Run > 1) transpose<Run / 2>(rows);
}

// [rows,columns] -> [columns,rows]
inline void transpose_matrix(const float* from, Index rows, Index columns, float* to) {
  for (Index i = 0; i < rows; i += kLanes) {
    for (Index j = 0; j < columns; j += kLanes) {
      Floats square[kLanes];
      for (Index n = 0; n < kLanes; ++n) {
        square[n] = load(from + (i + n) * columns + j, i + n < rows ? columns - j : 0);
      }
      transpose(square);
      for (Index n = 0; n < std::min<Index>(kLanes, columns - j); ++n) {
        store(to + (j + n) * rows + i, square[n], rows - i);
      }
    }
  }
}

inline Floats square_root(Floats x) {
  Floats roots;
  for (int i = 0; i < kLanes; ++i) roots[i] = __builtin_sqrtf(x[i]);
  return roots;
}

// e^x for x <= 0, as 2^n e^r with |r| <= ln(2)/2. Its relative error is below 3e-7.
inline Floats exponential(Floats x) {
  constexpr float kRounder = 0x1.8p23f;  // adding it leaves an integer in the lowest bits
  Floats shifted = x * 1.44269504f + kRounder;
  Floats n = shifted - kRounder;
  Floats r = x - n * 0.693359375f + n * 2.12194440e-4f;  // ln(2), in two parts
  Floats series = r * (1.f / 720) + 1.f / 120;
  series = series * r + 1.f / 24;
  series = series * r + 1.f / 6;
  series = series * r + 0.5f;
  series = series * r + 1.f;
  series = series * r + 1.f;
  Floats power = (Floats)(((Words)shifted + 127) << 23);
  return x < -87.f ? Floats{} : series * power;
}
