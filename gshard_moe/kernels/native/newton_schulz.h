// Muon's iteration towards the nearest orthogonal matrix.
#pragma once

#include "products.h"

// x[R,C] as words, for a sum over its rows.
template <class Word>
Matrix<Word> words_of_columns(const float* x, Index R, Index C, Scratch& scratch) {
  if constexpr (std::is_same_v<Word, float>) {
    return {x, C};
  } else {
    float* words = scratch.floats(ceil_div(R, 2) * C + kLanes);
    for (Index i = 0; i < R; i += 2) {
      for (Index j = 0; j < C; j += kLanes) {
        Matrix<float> rest{x + i * C + j, C};
        store(words + i / 2 * C + j, words_across<Bfloat16>(rest, C - j, R - i));
      }
    }
    return {reinterpret_cast<const Word*>(words), C};
  }
}

// x[R,C] as words, for a sum over its columns.
template <class Word>
Matrix<Word> words_of_rows(const float* x, Index R, Index C, Scratch& scratch) {
  if constexpr (std::is_same_v<Word, float>) {
    return {x, C};
  } else {
    Index stride = ceil_div(C, 2);
    float* words = scratch.floats(R * stride + kLanes);
    for (Index i = 0; i < R; ++i) {
      for (Index j = 0; j < C; j += 2 * kLanes) {
        store(words + i * stride + j / 2, words_along<Bfloat16>(x + i * C + j, C - j));
      }
    }
    return {reinterpret_cast<const Word*>(words), stride};
  }
}

// Completes a symmetric x[C,C], of which each row is known from the vector on the diagonal.
inline void mirror(float* x, Index C) {
  for (Index j = kLanes; j < C; j += kLanes) {
    for (Index i = 0; i < j; i += kLanes) {
      Floats square[kLanes];
      for (Index n = 0; n < kLanes; ++n) square[n] = load(x + (i + n) * C + j);
      transpose(square);
      for (Index n = 0; n < kLanes; ++n) store(x + (j + n) * C + i, square[n]);
    }
  }
}

// Steps X <- X (a + b G + c G G), with G = X'X, on a tall X[R,C]. In this form no right operand is
// transposed. The two buffers take turns, and `x` ends as the one that holds the result.
template <class Word>
void newton_schulz(Threads threads, Index steps, float*& x, float*& other, Index R, Index C) {
  constexpr float a = 3.4445f, b = -4.7750f, c = 2.0315f;
  constexpr Index kStripRows = 2 * kTileRows;
  constexpr Index per_word = std::is_same_v<Word, float> ? 1 : 2;
  thread_local Scratch scratch[4];
  float *gram = scratch[0].floats(C * C), *factor = scratch[1].floats(C * C);
  auto product = [&](Matrix<Word> left, Matrix<Word> right, float* to, Index rows, Index depth) {
    Sizes sizes{rows, C, ceil_div(depth, per_word)};
    if (threads.count() == 1) return multiply(left, right, to, C, sizes);
    multiply_all<Word, Word, float>(threads, {{left, right, to, C, sizes}});
  };
  auto square = [&](const float* from, Index depth, float* to) {  // from' from
    auto columns = words_of_columns<Word>(from, depth, C, scratch[2]);
    if (threads.count() > 1 || C > kNearStride || C % kLanes) {  // each strip would pack anew
      return product(columns.transposed(), columns, to, C, depth);
    }
    for (Index i = 0; i < C; i += kStripRows) {
      Index j = i / kLanes * kLanes;
      Sizes sizes{std::min(kStripRows, C - i), C - j, ceil_div(depth, per_word)};
      multiply(columns.from(0, i).transposed(), columns.from(0, j), to + i * C + j, C, sizes);
    }
    mirror(to, C);
  };
  for (Index i = 0; i < steps; ++i, std::swap(x, other)) {
    square(x, R, gram);
    square(gram, C, factor);
    for (Index j = 0; j < C * C; j += kLanes) {
      store(factor + j, b * load(gram + j) + c * load(factor + j));
    }
    for (Index j = 0; j < C; ++j) factor[j * C + j] += a;
    auto columns = words_of_columns<Word>(factor, C, C, scratch[2]);
    product(words_of_rows<Word>(x, R, C, scratch[3]), columns, other, R, C);
  }
}
