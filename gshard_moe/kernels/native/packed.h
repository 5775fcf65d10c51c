// Products for decoding, on all threads: few rows, and weights that were packed once.
#pragma once

#include "sparse.h"

// The rows that are to be computed, in the order of their experts.
struct LiveRows {
  std::vector<Row> rows;
  std::vector<Index> first{0};  // of each expert

  // It writes zeros as the results of the others.
  explicit LiveRows(const Call& call) {
    Index R = call.size(1, 0), I = call.size(1, 1), O = call.output(0).dimensions()[1], r = 0;
    const float* x = call.in<float>(1);
    const int32_t* count = call.in<int32_t>(2);
    const bool* live = call.in<bool>(3);
    float* y = call.out<float>(0);
    rows.reserve(R);
    for (Index e = 0, E = call.size(0, 0); e < E; ++e) {
      for (Index end = std::min<Index>(r + count[e], R); r < end; ++r) {
        if (live[r]) {
          rows.push_back({x + r * I, y + r * O});
        } else {
          std::memset(y + r * O, 0, O * sizeof(float));
        }
      }
      first.push_back(rows.size());
    }
    std::memset(y + r * O, 0, (R - r) * O * sizeof(float));
  }

  Index count(Index expert) const { return first[expert + 1] - first[expert]; }
};

// Panels [begin, end) of one expert.
struct PanelRun {
  Index expert, begin, end;
};

// Runs of whole `unit`s. They shrink towards the end, so that the threads finish together.
inline std::vector<PanelRun> panel_runs(const LiveRows& live, Index panels, Index depth,
                                        Index unit, Index threads) {
  constexpr Index kLeastWork = 1 << 18;
  // Reading a panel from memory costs about as much as a tile of rows.
  auto work = [&](Index e) {
    return live.count(e) ? (live.count(e) + kTileRows) * depth * kTileColumns : 0;
  };
  Index E = live.first.size() - 1, left = 0;
  for (Index e = 0; e < E; ++e) left += work(e) * panels;
  std::vector<PanelRun> runs;
  for (Index e = 0; e < E; ++e) {
    for (Index begin = 0; work(e) && begin < panels; begin = runs.back().end) {
      Index size = ceil_div(std::max(left / (3 * threads), kLeastWork), work(e));
      runs.push_back({e, begin, std::min(begin + round_up(size, unit), panels)});
      left -= (runs.back().end - begin) * work(e);
    }
  }
  return runs;
}

// w[E,panels,words,...], x[R,I], count[E], live[R], with int8 scale[E,O] and total[E,O] -> y[R,O]
// Rows that are not live give zeros. The panels are a multiple of kSparsePanels.
template <class T>
void packed_product(const Call& call) {
  constexpr bool is_float = std::is_same_v<T, float>, is_int8 = std::is_same_v<T, int8_t>;
  Index panels = call.size(0, 1), depth = call.size(0, 2);
  Index I = call.size(1, 1), O = call.output(0).dimensions()[1];
  const float* w = call.in<float>(0);
  const float *scale = is_int8 ? call.in<float>(4) : w, *total = is_int8 ? call.in<float>(5) : w;
  float floor = call.option("relu") ? 0 : -INFINITY;
  LiveRows live(call);
  std::vector<Row>& rows = live.rows;

  thread_local Scratch scratch;
  auto each_row = [&](auto prepare) {
    call.threads.each_run(rows.size(), ceil_div(1 << 15, I), [&](Index begin, Index end) {
      for (Index r = begin; r < end; ++r) prepare(r);
    });
  };
  SparseRun* runs = nullptr;
  if constexpr (!is_float) {
    Index stride = round_up(depth, kLanes) + kLanes;  // or rows would evict each other
    float* words = scratch.floats(rows.size() * stride);
    bool outliers = call.option("outliers");
    each_row([&](Index r) {
      make_words<T>(rows[r].words, I, words + r * stride, rows[r], outliers);
    });
  } else if (is_sparse(rows, I, O)) {
    Index size = ceil_div(I, kSparseDepth) * rows.size() * sizeof(SparseRun);
    runs = reinterpret_cast<SparseRun*>(scratch.floats(size / sizeof(float)));
    each_row([&](Index r) { make_runs(rows[r].words, I, runs + r, rows.size()); });
  }

  Index unit = runs ? kSparsePanels : 1;
  auto tasks = panel_runs(live, panels, depth, unit, call.threads.count());
  call.threads.each(tasks.size(), [&](Index i) {
    auto [e, begin, end] = tasks[i];
    for (Index p = begin, first = live.first[e]; p < end && p * kTileColumns < O; p += unit) {
      Index at = (e * panels + p) * kTileColumns, column = p * kTileColumns;
      Panel panel{w + at * depth, scale + at, total + at, depth, column, O - column, floor};
      if (runs) {
        multiply_sparse(panel, &rows[first], runs + first, rows.size(), live.count(e));
      } else {
        multiply_rows<T>(panel, &rows[first], live.count(e));
      }
    }
  });
}

inline void packed_product_int8(const Call& call) { packed_product<int8_t>(call); }
