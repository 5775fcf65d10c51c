// Products on all threads, over rows that are sorted by expert. A dense layer is one expert.
#pragma once

#include "multiply.h"

// c = a b, with rows of `c` that lie `stride` apart.
template <class T, class Stored, class Result>
struct Product {
  Matrix<T> a;
  Matrix<Stored> b;
  Result* c;
  Index stride;
  Sizes sizes;
  bool add = false;              // to `c`, which must be float32
  bool relu = false;             // applied to the result
  const Result* gate = nullptr;  // shaped like `c`: the result is zero where this is not positive
};

template <class T, class Stored, class Result>
void multiply_part(const Product<T, Stored, Result>& p, Index row, Index column, Sizes sizes) {
  constexpr bool rounds = !std::is_same_v<Result, float>;
  thread_local Scratch scratch;
  Index corner = row * p.stride + column, stride = rounds ? sizes.columns : p.stride;
  float* sums = rounds ? scratch.floats(sizes.rows * stride) : (float*)(p.c + corner);
  auto finish = [&](Index begin, Index end) {
    for (Index i = begin; i < end; ++i) {
      for (Index j = 0, left = sizes.columns; left > 0; j += kLanes, left -= kLanes) {
        Index at = corner + i * p.stride + j;
        Floats y = load(sums + i * stride + j, left);
        if (p.relu) y = maximum(y, Floats{});
        if (p.gate) {
          __builtin_prefetch(p.gate + at + kTileRows * p.stride, 0, 2);
          y = load(p.gate + at, left) > 0 ? y : Floats{};
        }
        store(p.c + at, y, left);
      }
    }
  };
  RowsDone done = rounds || p.relu || p.gate ? RowsDone(std::ref(finish)) : nullptr;
  multiply(p.a.from(row, 0), p.b.from(0, column), sums, stride, sizes, p.add, done);
}

template <class T, class Stored, class Result>
void multiply_all(Threads threads, const std::vector<Product<T, Stored, Result>>& products) {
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
    const Product<T, Stored, Result>* product;
    Index row, column;
    Sizes sizes;
  };
  std::vector<Task> tasks;
  for (const auto& p : products) {
    auto [rows, columns, depth] = p.sizes;
    if (rows == 0) continue;
    Index tall = round_up(ceil_div(rows, ceil_div(rows, height)), kLanes);
    Index wide = block_columns(p.a, columns, depth);
    for (Index i = 0; i < rows; i += tall) {
      for (Index j = 0; j < columns; j += wide) {
        tasks.push_back({&p, i, j, {std::min(tall, rows - i), std::min(wide, columns - j), depth}});
      }
    }
  }
  threads.each(tasks.size(), [&](Index i) {
    multiply_part(*tasks[i].product, tasks[i].row, tasks[i].column, tasks[i].sizes);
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

  std::vector<Product<T, float, T>> products;
  Index row = 0;
  for (Index e = 0, E = call.size(1, 0); e < E; ++e) {
    Index rows = std::clamp<Index>(count[e], 0, R - row);
    Matrix<float> own{w + e * I * O, transposed ? 1 : O, transposed ? I : 1};
    products.push_back({{x + row * I, I}, own, y + row * O, O, {rows, O, I}, false, relu,
                        gate ? gate + row * O : nullptr});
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

  std::vector<Product<T, T, float>> products;
  for (Index e = 0, row = 0, E = call.size(2, 0); e < E; ++e) {
    Index rows = std::clamp<Index>(count[e], 0, R - row);
    products.push_back({{x + row * I, 1, I}, {dy + row * O, O}, dw + e * I * O, O, {I, O, rows}});
    row += rows;
  }
  multiply_all(call.threads, products);
}
