// The processor's widest vectors, through the extensions that GCC and Clang share.
#pragma once

#include <algorithm>
#include <cstdint>
#include <cstring>
#include <type_traits>
#include <utility>

// For what takes or gives a tile of sums, which must stay in the registers.
#define INLINE __attribute__((always_inline))

using Index = int64_t;

constexpr Index kLine = 64;  // bytes of a cache line

#if defined(__AVX512F__)
constexpr int kLanes = 16;
#elif defined(__AVX2__)
constexpr int kLanes = 8;
#else
constexpr int kLanes = 4;
#endif

#if defined(__AVX512F__) || defined(__aarch64__)
constexpr int kRegisters = 32;
#else
constexpr int kRegisters = 16;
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

template <int Count, class Body>
INLINE inline void unrolled(Body body) {
#pragma GCC unroll 32
  for (int i = 0; i < Count; ++i) body(i);
}

// AddressSanitizer cannot see into assembly.
#if defined(__AVX512BW__) && defined(__AVX512VL__) && !defined(__SANITIZE_ADDRESS__)
inline uint64_t first_bits(Index count) { return (uint64_t{1} << std::max<Index>(count, 0)) - 1; }

template <class Vector>
Vector read_part(const void* from, Index bytes) {
  Vector part;
  auto& whole = *static_cast<const char(*)[sizeof part]>(from);
  asm("vmovdqu8 %1, %0%{%2%}%{z%}" : "=v"(part) : "m"(whole), "Yk"(first_bits(bytes)));
  return part;
}

template <class Vector>
void write_part(void* to, Vector part, Index bytes) {
  auto& whole = *static_cast<char(*)[sizeof part]>(to);
  asm("vmovdqu8 %1, %0%{%2%}" : "+m"(whole) : "v"(part), "Yk"(first_bits(bytes)));
}
#else
// Out of line, as the ends of rows are rare and would bloat every loop.
template <class Vector>
__attribute__((noinline)) Vector read_part(const void* from, Index bytes) {
  Vector part{};
  if (bytes > 0) std::memcpy(&part, from, bytes);
  return part;
}

template <class Vector>
__attribute__((noinline)) void write_part(void* to, Vector part, Index bytes) {
  if (bytes > 0) std::memcpy(to, &part, bytes);
}
#endif

// The first `count` elements, or as many as fit. The other lanes are zero.
template <class Vector, class T>
INLINE inline Vector read(const T* from, Index count) {
  Index bytes = count * sizeof(T);
  if (__builtin_expect(bytes < Index{sizeof(Vector)}, 0)) return read_part<Vector>(from, bytes);
  Vector whole;
  std::memcpy(&whole, from, sizeof whole);
  return whole;
}

template <class Vector, class T>
INLINE inline void write(T* to, Vector whole, Index count) {
  Index bytes = count * sizeof(T);
  if (__builtin_expect(bytes < Index{sizeof(Vector)}, 0)) return write_part(to, whole, bytes);
  std::memcpy(static_cast<void*>(to), &whole, sizeof whole);
}

// A word in every lane.
INLINE inline Words broadcast(const float* word) {
  uint32_t bits;
  std::memcpy(&bits, word, sizeof bits);
  return Words{} + bits;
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

#if defined(__AVX512BF16__)
// Picks lanes of 16 bits in turns from two runs, of which the second begins at `second`.
constexpr Words in_turns(uint32_t second) {
  constexpr Words kNumbers = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
  return kNumbers | (kNumbers + second) << 16;
}
#endif

// A Bfloat16Pair in each lane.
INLINE inline Floats pairs(HalfWords first, HalfWords second) {
#if defined(__AVX512BF16__)
  Words both = in_turns(2 * kLanes);
  asm("vpermi2w %g2, %g1, %0" : "+v"(both) : "v"(first), "v"(second));
  return (Floats)both;
#else
  return (Floats)(widen(first) | widen(second) << 16);
#endif
}

INLINE inline Floats pairs(Floats first, Floats second) {
#if defined(__AVX512BF16__)
  Floats both = side_by_side(first, second);
  asm("vpermw %0, %1, %0" : "+v"(both) : "v"(in_turns(kLanes)));
  return both;
#else
  return pairs(to_bfloat16(first), to_bfloat16(second));
#endif
}

INLINE inline Floats load(const float* from, Index count = kLanes) {
  return read<Floats>(from, count);
}

INLINE inline Floats load(const Bfloat16* from, Index count = kLanes) {
  return (Floats)(widen(read<HalfWords>(from, count)) << 16);
}

INLINE inline void store(float* to, Floats x, Index count = kLanes) { write(to, x, count); }

INLINE inline void store(Bfloat16* to, Floats x, Index count = kLanes) {
  write(to, to_bfloat16(x), count);
}

template <class From, class To>
void copy(const From* from, To* to, Index count) {
  for (Index i = 0; i < count; i += kLanes) store(to + i, load(from + i, count - i), count - i);
}

inline Floats splat(float x) { return x - Floats{}; }

// Keeps a NaN in `a`, so that a run that diverges is noticed.
INLINE inline Floats maximum(Floats a, Floats b) {
#if defined(__AVX2__)
  asm("vmaxps %1, %2, %0" : "=v"(a) : "v"(a), "v"(b));  // GCC takes two, if `b` is a constant
  return a;
#else
  return b > a ? b : a;
#endif
}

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

// Lane i of the result is the sum of the lanes of `x[i]`.
template <int Run = kLanes / 2>
INLINE inline Floats sums_of_lanes(Floats (&x)[kLanes]) {
#pragma GCC unroll 8
  for (int i = 0; i < Run; ++i) {
    x[i] = alternate<Run, 0>(x[i], x[i + Run]) + alternate<Run, 1>(x[i], x[i + Run]);
  }
  if constexpr (Run > 1) return sums_of_lanes<Run / 2>(x);
  return x[0];
}

// Swaps the two blocks off the diagonal, and then does the same within each block.
template <int Run = kLanes / 2>
INLINE inline void transpose(Floats (&rows)[kLanes]) {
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
      unrolled<kLanes>([&](int n) INLINE {
        square[n] = i + n < rows ? load(from + (i + n) * columns + j, columns - j) : Floats{};
      });
      transpose(square);
      unrolled<kLanes>([&](int n) INLINE {
        if (j + n < columns) store(to + (j + n) * rows + i, square[n], rows - i);
      });
    }
  }
}

inline Floats square_root(Floats x) {
  Floats roots;
  for (int i = 0; i < kLanes; ++i) roots[i] = __builtin_sqrtf(x[i]);
  return roots;
}

// e^x for x < 88, as 2^n e^r with |r| <= ln(2)/2. Its relative error is below 3e-7, or about 1e-4
// for a result that is to be rounded to bfloat16.
template <class T = float>
INLINE inline Floats exponential(Floats x) {
  constexpr float kRounder = 0x1.8p23f + 127;  // adding it leaves an exponent in the lowest bits
  x = maximum(x, splat(-88.f));                // where that exponent is zero, and so is the result
  Floats shifted = x * 1.44269504f + kRounder;
  Floats n = shifted - kRounder, series;
  if constexpr (std::is_same_v<T, float>) {
    Floats r = x - n * 0.693359375f + n * 2.12194440e-4f;  // ln(2), in two parts
    series = r * (1.f / 720) + 1.f / 120;
    series = series * r + 1.f / 24;
    series = series * r + 1.f / 6;
    series = series * r + 0.5f;
    series = series * r + 1.f;
    series = series * r + 1.f;
  } else {
    Floats r = x * 1.44269504f - n;  // in powers of 2
    series = ((r * 0.0550089f + 0.2422110f) * r + 0.6932829f) * r + 1.f;
  }
  return series * (Floats)((Words)shifted << 23);
}
