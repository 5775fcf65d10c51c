// Muon's iteration towards the nearest orthogonal matrix.
#pragma once

#include "products.h"
#include "small.h"

// Completes a symmetric x[C,C], of which the part below the diagonal is known.
inline void mirror(float* x, Index C) {
  for (Index j = kUnit; j < C; j += kLanes) {
    for (Index i = 0; i < j / kUnit * kUnit; i += kLanes) {
      Floats square[kLanes];
      unrolled<kLanes>([&](int n) INLINE {
        square[n] = j + n < C ? load(x + (j + n) * C + i) : Floats{};
      });
      transpose(square);
      unrolled<kLanes>([&](int n) INLINE { store(x + (i + n) * C + j, square[n], C - j); });
    }
  }
}

// c = a b, from words.
template <class T>
void multiply_words(Threads threads, Matrix<float> a, Matrix<float> b, Sizes sizes, float* c,
                    bool is_symmetric, Ahead& ahead) {
  constexpr Index kSmallMatrix = 1 << 17;  // elements
  const Index R = sizes.rows, C = sizes.columns, depth = sizes.depth;
  if (threads.count() > 1 || std::max(R, depth) * C > kSmallMatrix) {
    using Word = std::conditional_t<std::is_same_v<T, float>, float, Bfloat16Pair>;
    auto typed = [](Matrix<float> m) {
      return Matrix<Word>{reinterpret_cast<const Word*>(m.data), m.row_stride, m.column_stride};
    };
    sizes.depth = ceil_div(depth, kPerWord<T>);
    return multiply_all<Word, Word>(threads, {{typed(a), typed(b), sizes, written(c, C)}});
  }
  thread_local Scratch scratch;
  if (kUsesAmx<T> && a.column_stride != 1) a = by_rows(a, R, padded_words<T>(depth), scratch);
  for (Index j = 0; j < C; j += kUnit) {
    Index first = is_symmetric ? j : 0;
    auto keep = [=](Index i, Index, Floats sum, Floats next) INLINE {
      if (first + i < R) store_both(c + (first + i) * C + j, sum, next, C - j);
    };
    multiply_small<T>(a.from(first, 0), b.from(0, j), {R - first, kUnit, depth}, ahead, keep);
  }
  if (is_symmetric) mirror(c, C);
}

// Steps X <- X (a + b G + c G G), with G = X'X, on a tall X[R,C]. In this form no right operand is
// transposed. The products round their operands to T.
template <class T>
void newton_schulz(Threads threads, Index steps, float* x, Index R, Index C, Ahead& ahead) {
  constexpr float a = 3.4445f, b = -4.7750f, c = 2.0315f;
  thread_local Scratch scratch[4];
  float *gram = scratch[0].floats(C * C), *factor = scratch[1].floats(C * C);
  auto square = [&](const float* from, Index depth, float* to) {  // from' from
    auto words = across<T>(rows_of(from, C), depth, C, scratch[2]);
    multiply_words<T>(threads, words.transposed(), words, {C, C, depth}, to, true, ahead);
  };
  for (Index i = 0; i < steps; ++i) {
    square(x, R, gram);
    square(gram, C, factor);
    for (Index j = 0; j < C * C; j += kLanes) {
      store(factor + j, b * load(gram + j) + c * load(factor + j));
    }
    for (Index j = 0; j < C; ++j) factor[j * C + j] += a;
    auto left = along<T>(rows_of(x, C), R, C, scratch[3]);
    auto right = across<T>(rows_of(factor, C), C, C, scratch[2]);
    multiply_words<T>(threads, left, right, {R, C, C}, x, false, ahead);
  }
}
