// Products on all threads, over rows that are sorted by expert. A dense layer is one expert.
#pragma once

#include "multiply.h"

template <class T, class Stored>
struct Product {
  Matrix<T> a;
  Matrix<Stored> b;
  Sizes sizes;
  Finish finish;
};

// Writes `change(sum, place)` to each place of c, whose rows lie `stride` apart.
template <class Result, class Change>
Finish written(Result* c, Index stride, Change change) {
  return [=](const Sums& sums) {
    sums.each([=](Index row, Index column, Floats sum, Index left) INLINE {
      Index at = row * stride + column;
      __builtin_prefetch(c + at + kTileRows * stride, 1, 2);
      store(c + at, change(sum, at, left), left);
    });
  };
}

template <class Result>
Finish written(Result* c, Index stride) {
  return written(c, stride, [](Floats sum, Index, Index) INLINE { return sum; });
}

template <class T, class Stored>
void multiply_all(Threads threads, const std::vector<Product<T, Stored>>& products) {
  Index strips = 0, work = 0;
  for (const auto& p : products) {
    auto [rows, columns, depth] = p.sizes;
    strips += rows * ceil_div(columns, block_columns(p.a, columns, depth));
    work += rows * columns * depth;
  }
  if (work < 1 << 20) threads = Threads();  // done before another thread would wake

  // Each task packs its own right operand, so tasks are as tall as an even load allows.
  Index height = std::max(ceil_div(strips, threads.count()), Index{32});
  height = ceil_div(height, ceil_div(height, 1024));
  struct Task {
    const Product<T, Stored>* product;
    Index row, column;
    Sizes sizes;
  };
  std::vector<Task> tasks;
  for (const auto& p : products) {
    auto [rows, columns, depth] = p.sizes;
    if (rows == 0) continue;
    Index tall = round_up(ceil_div(rows, ceil_div(rows, height)), kUsesAmx<T> ? kAmxSize : kLanes);
    Index wide = block_columns(p.a, columns, depth);
    for (Index i = 0; i < rows; i += tall) {
      for (Index j = 0; j < columns; j += wide) {
        tasks.push_back({&p, i, j, {std::min(tall, rows - i), std::min(wide, columns - j), depth}});
      }
    }
  }
  threads.each(tasks.size(), [&](Index i) {
    const Task& task = tasks[i];
    const auto& p = *task.product;
    multiply(p.a.from(task.row, 0), p.b.from(0, task.column), task.sizes, [&](Sums sums) {
      sums.row += task.row;
      sums.column += task.column;
      p.finish(sums);
    });
  });
}

// x[R,I], w[E,I,O] or transposed [E,O,I], count[E], and optionally gate[R,O] -> y[R,O]
template <class T>
void rows_product(const Call& call) {
  Index R = call.size(0, 0), I = call.size(0, 1), O = call.output(0).dimensions()[1];
  bool transposed = call.option("transposed"), relu = call.option("relu");
  const T *x = call.in<T>(0), *gate = call.inputs.size() > 3 ? call.in<T>(3) : nullptr;
  const float* w = call.in<float>(1);
  const int32_t* count = call.in<int32_t>(2);
  T* y = call.out<T>(0);

  auto finish = [=](Index row) {
    if (relu) {
      return written(y + row * O, O, [](Floats sum, Index, Index) INLINE {
        return maximum(sum, Floats{});
      });
    }
    if (!gate) return written(y + row * O, O);
    return written(y + row * O, O, [=](Floats sum, Index at, Index left) INLINE {
      __builtin_prefetch(gate + (row + kTileRows) * O + at, 0, 2);
      return load(gate + row * O + at, left) > 0 ? sum : Floats{};
    });
  };
  std::vector<Product<T, float>> products;
  Index row = 0;
  for (Index e = 0, E = call.size(1, 0); e < E; ++e) {
    Index rows = std::clamp<Index>(count[e], 0, R - row);
    Matrix<float> own{w + e * I * O, transposed ? 1 : O, transposed ? I : 1};
    products.push_back({{x + row * I, I}, own, {rows, O, I}, finish(row)});
    row += rows;
  }
  multiply_all(call.threads, products);
  std::memset(y + row * O, 0, (R - row) * O * sizeof(T));
}

// x[R,I], dy[R,O], count[E] -> dw[E,I,O]
template <class T>
void weights_product(const Call& call) {
  Index R = call.size(0, 0), I = call.size(0, 1), O = call.size(1, 1);
  const T *x = call.in<T>(0), *dy = call.in<T>(1);
  const int32_t* count = call.in<int32_t>(2);
  float* dw = call.out<float>(0);

  std::vector<Product<T, T>> products;
  for (Index e = 0, row = 0, E = call.size(2, 0); e < E; ++e) {
    Index rows = std::clamp<Index>(count[e], 0, R - row);
    Finish finish = written(dw + e * I * O, O);
    products.push_back({{x + row * I, 1, I}, {dy + row * O, O}, {I, O, rows}, finish});
    row += rows;
  }
  multiply_all(call.threads, products);
}
