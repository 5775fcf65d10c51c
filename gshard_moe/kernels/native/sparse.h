// The same product for float32 rows that are mostly zero, as they are after a ReLU.
//
// It adds the same terms in the same order, and so gives the same bits. Each product needs a load
// of its own, so a block of the weight must stay in the first-level cache while all rows pass.
#pragma once

#include "panel.h"

constexpr int kSparseVectors = 8;
constexpr Index kSparsePanels = kSparseVectors / kTileVectors;
constexpr Index kSparseDepth = std::min(512 / kLanes, 64);  // so that a block has 16 kB at most

// A row's part of a block.
struct SparseRun {
  float values[kSparseDepth];
  uint64_t nonzero;
};

// Whether this product is the faster one, judged from a few rows. Shallower blocks cost more to
// start and to end, and making the runs costs as much as some columns.
inline bool is_sparse(const std::vector<Row>& rows, Index depth, Index columns) {
  Index seen = 0, nonzero = 0;
  for (size_t r = 0; r < rows.size(); r += ceil_div(rows.size(), 4), seen += depth) {
    for (Index k = 0; k < depth; ++k) nonzero += rows[r].words[k] != 0;
  }
  return nonzero < seen * ((kSparseDepth == 64 ? 0.6 : 0.4) - 24.0 / columns);
}

// Writes one run for each block, `stride` apart.
inline void make_runs(const float* x, Index depth, SparseRun* run, Index stride) {
  for (Index first = 0; first < depth; first += kSparseDepth, run += stride) {
    for (Index k = 0; k < kSparseDepth; k += 16) __builtin_prefetch(run[1].values + k, 1, 3);
    uint64_t nonzero = 0;
    for (Index part = 0; part < kSparseDepth; part += 16) {
      Floats bits{};  // which a float32 sums exactly
#pragma GCC unroll 4
      for (int k = 0; k < 16; k += kLanes) {
        Floats value = load(x + first + part + k, depth - first - part - k);
        store(run->values + part + k, value);
        bits += value != 0 ? (Floats)((lane_numbers() + k + 127) << 23) : Floats{};
      }
      nonzero |= uint64_t(int32_t(sum_of_lanes(bits))) << part;
    }
    run->nonzero = nonzero;
  }
}

// For kSparsePanels panels from `panel` on. `runs` is [block, row], with blocks `stride` apart.
inline void multiply_sparse(const Panel panel, const Row* rows, const SparseRun* runs,
                            Index stride, Index count) {
  thread_local Scratch scratch;
  constexpr Index kWidth = kSparseVectors * kLanes, kPerLine = kLine / sizeof(float);
  float* partial = scratch.floats(count * kWidth);
  std::fill_n(partial, count * kWidth, 0.f);
  Index panel_stride = panel.depth * kTileColumns, block_size = kSparseDepth * kTileColumns;
  Index share = round_up(ceil_div(block_size, count), kPerLine);

  for (Index first = 0; first < panel.depth; first += kSparseDepth, runs += stride) {
    const float* b = panel.words + first * kTileColumns;
    bool is_last = first + kSparseDepth >= panel.depth;
    const float* next = is_last ? panel.words + kSparsePanels * panel_stride : b + block_size;
    for (Index r = 0; r < count; ++r) {
      // The rows share the work of fetching the next block.
      for (Index i = r * share; i < std::min((r + 1) * share, block_size); i += kPerLine) {
#pragma GCC unroll 4
        for (int p = 0; p < kSparsePanels; ++p) {
          __builtin_prefetch(next + p * panel_stride + i, 0, 2);
        }
      }
      Floats sums[kSparseVectors];
#pragma GCC unroll 8
      for (int v = 0; v < kSparseVectors; ++v) sums[v] = load(partial + r * kWidth + v * kLanes);
      for (uint64_t left = runs[r].nonzero; left; left &= left - 1) {
        uint64_t k = __builtin_ctzll(left);
        Floats a = splat(runs[r].values[k]);
        const float* row = b + k * kTileColumns;
#pragma GCC unroll 8
        for (int v = 0; v < kSparseVectors; ++v) {
          sums[v] += a * load(row + v / kTileVectors * panel_stride + v % kTileVectors * kLanes);
        }
      }
#pragma GCC unroll 8
      for (int v = 0; v < kSparseVectors; ++v) store(partial + r * kWidth + v * kLanes, sums[v]);
    }
  }
  for (Index r = 0; r < count; ++r) {
    for (Index j = 0; j < std::min(kWidth, panel.columns); j += kLanes) {
      Floats y = maximum(load(partial + r * kWidth + j), splat(panel.floor));
      store(rows[r].result + panel.column + j, y, panel.columns - j);
    }
  }
}
