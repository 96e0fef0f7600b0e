// x [rows, inputs] times packed weights [panels, inputs, kPanel], or a stack of such matrices, with float32 sums.
//
// A panel holds kPanel outputs side by side, so the weights stream from memory once, in order, while the sums of
// several rows stay in registers. Each sum runs over the inputs in order, whatever the tile or the thread.
#pragma once

#include <algorithm>
#include <vector>

#include "simd.h"
#include "threads.h"

namespace jaxspec {

constexpr int kPanel = 2 * kLanes;
constexpr int kTileRows = kRegisters * 3 / 8;  // Two sums a row. With fewer registers to spare, GCC spills a sum.
constexpr int kGroup = 4;                      // Panels taken together.
constexpr int kPrefetchBytes = 2048;

template <typename Weight>
void PackPanels(const Weight* matrix, int64_t outputs, int64_t inputs, Weight* packed) {
  constexpr int64_t kBlock = 64;
  for (int64_t first = 0; first < outputs; first += kPanel, packed += inputs * kPanel) {
    for (int64_t block = 0; block < inputs; block += kBlock) {
      for (int64_t row = first; row < std::min(outputs, first + kPanel); ++row) {
        for (int64_t k = block; k < std::min(inputs, block + kBlock); ++k) {
          packed[k * kPanel + row - first] = matrix[row * inputs + k];
        }
      }
    }
  }
}

template <typename Weight>
void TakeRow(const Weight* packed, int64_t row, int64_t inputs, float* out) {
  for (int64_t k = 0; k < inputs; ++k) {
    Floats wide[2];
    Weight::Widen(packed + (row / kPanel * inputs + k) * kPanel, wide);
    const int lane = Weight::Lane(row % kPanel);
    out[k] = wide[lane / kLanes][lane % kLanes];
  }
}

// The rows of x, regrouped in tiles of [inputs, rows]. Padding is all zeros and is left out, so it costs nothing.
struct RowTiles {
  // The live rows [first, first + rows) that meet one matrix of a stack. A dense product has one share.
  struct Share {
    int64_t matrix, first, rows;
    int64_t Tiles() const { return CeilDiv(rows, kTileRows); }
    int64_t Top(int64_t tile) const { return first + tile * rows / Tiles(); }
  };

  // `matrices` [rows] names each row's matrix; a negative one counts as padding.
  RowTiles(const float* x, int64_t rows, int64_t inputs, const int32_t* matrices = nullptr) : inputs(inputs) {
    const auto matrix_of = [=](int64_t row) { return matrices ? matrices[row] : 0; };
    for (int64_t row = 0; row < rows; ++row) {
      const bool zero = std::all_of(x + row * inputs, x + (row + 1) * inputs, [](float value) { return value == 0; });
      (zero || matrix_of(row) < 0 ? zero_rows : live_rows).push_back(row);
    }
    std::sort(live_rows.begin(), live_rows.end(), [=](int64_t a, int64_t b) { return matrix_of(a) < matrix_of(b); });
    shares.push_back({live_rows.empty() ? 0 : matrix_of(live_rows[0]), 0, 0});
    for (int64_t row : live_rows) {
      const Share last = shares.back();
      if (matrix_of(row) != last.matrix) shares.push_back({matrix_of(row), last.first + last.rows, 0});
      ++shares.back().rows;
    }
    static thread_local std::vector<float> scratch;
    scratch.resize(std::max(scratch.size(), live_rows.size() * inputs));
    values = scratch.data();
    for (const Share& share : shares) {
      for (int64_t tile = 0; tile < share.Tiles(); ++tile) Transpose(x, share.Top(tile), share.Top(tile + 1));
    }
  }

  void Transpose(const float* x, int64_t top, int64_t end) {
    for (int64_t row = top; row < end; ++row) {
      const float* from = x + live_rows[row] * inputs;
      for (int64_t k = 0; k < inputs; ++k) values[top * inputs + k * (end - top) + row - top] = from[k];
    }
  }

  int64_t inputs;
  std::vector<int64_t> live_rows, zero_rows;
  std::vector<Share> shares;
  float* values;
};

using GroupSums = float[kGroup * kPanel];

// Stores a panel's two vectors of sums in the order of its outputs.
template <typename Weight, size_t... kLane>
ALWAYS_INLINE void StoreInOrder(float* to, Floats low, Floats high, std::index_sequence<kLane...>) {
  Store(to, Shuffle<Weight::Lane(kLane)...>(low, high));
  Store(to + kLanes, Shuffle<Weight::Lane(kLanes + kLane)...>(low, high));
}

template <typename Weight, int kRows, int kPanels>
__attribute__((noinline)) void MultiplyTile(const float* x, const Weight* weights, int64_t inputs, GroupSums* out,
                                            int first_panel) {
  weights += first_panel * inputs * kPanel;
  Floats sums[kRows][kPanels][2] = {};
  for (int64_t k = 0; k < inputs; ++k) {
#pragma GCC unroll 4
    for (int panel = 0; panel < kPanels; ++panel) {
      const Weight* next = weights + (panel * inputs + k) * kPanel;
      __builtin_prefetch(reinterpret_cast<const char*>(next) + kPrefetchBytes);
      Floats wide[2];
      Weight::Widen(next, wide);
#pragma GCC unroll 16
      for (int row = 0; row < kRows; ++row) {
        sums[row][panel][0] += wide[0] * x[k * kRows + row];
        sums[row][panel][1] += wide[1] * x[k * kRows + row];
      }
    }
  }
#pragma GCC unroll 16
  for (int row = 0; row < kRows; ++row) {
#pragma GCC unroll 4
    for (int panel = 0; panel < kPanels; ++panel) {
      float* to = out[row] + (first_panel + panel) * kPanel;
      StoreInOrder<Weight>(to, sums[row][panel][0], sums[row][panel][1], std::make_index_sequence<kLanes>());
    }
  }
}

// Few rows leave registers free for several panels at once, which keeps more loads in flight.
template <typename Weight, int kRows = kTileRows>
void MultiplyGroup(const float* x, int rows, const Weight* weights, int panels, int64_t inputs, GroupSums* out) {
  if constexpr (kRows > 1) {
    if (rows < kRows) return MultiplyGroup<Weight, kRows - 1>(x, rows, weights, panels, inputs, out);
  }
  constexpr int kAtOnce = 5 * kRows <= kTileRows ? 4 : 2 * kRows < kTileRows ? 2 : 1;
  int panel = 0;
  for (; panel + kAtOnce <= panels; panel += kAtOnce) MultiplyTile<Weight, kRows, kAtOnce>(x, weights, inputs, out, panel);
  for (; panel < panels; ++panel) MultiplyTile<Weight, kRows, 1>(x, weights, inputs, out, panel);
}

inline int64_t CountTasks(const Threads& threads, const RowTiles& x, int64_t outputs) {
  return std::min<int64_t>(x.shares.size() * CeilDiv(outputs, kGroup * kPanel), 16 * threads.count());
}

// Calls take(task, row, first output, sums, count) for every run of outputs of every row; a task's runs ascend.
template <typename Weight, typename Take>
void Multiply(Threads& threads, const RowTiles& x, const Weight* weights, int64_t outputs, Take take) {
  const int64_t groups = CeilDiv(outputs, kGroup * kPanel), matrix_rows = CeilDiv(outputs, kPanel) * kPanel;
  const int64_t parts = x.shares.size() * groups, tasks = CountTasks(threads, x, outputs);
  threads.For(tasks, [&](int64_t task) {
    static constexpr GroupSums kZeros = {};
    GroupSums sums[kTileRows] = {};  // `take` may read whole vectors past the count.
    for (int64_t part = task * parts / tasks; part < (task + 1) * parts / tasks; ++part) {
      const RowTiles::Share& share = x.shares[part / groups];
      const int64_t first = part % groups * kGroup * kPanel, width = std::min<int64_t>(kGroup * kPanel, outputs - first);
      const Weight* group = weights + (share.matrix * matrix_rows + first) * x.inputs;
      for (int64_t tile = 0; tile < share.Tiles(); ++tile) {
        const int64_t top = share.Top(tile), height = share.Top(tile + 1) - top;
        MultiplyGroup(x.values + top * x.inputs, height, group, CeilDiv(width, kPanel), x.inputs, sums);
        for (int64_t row = 0; row < height; ++row) take(task, x.live_rows[top + row], first, sums[row], width);
      }
      if (part >= groups) continue;
      for (int64_t row : x.zero_rows) take(task, row, first, kZeros, width);
    }
  });
}

template <typename Weight>
void Matmul(Threads& threads, const RowTiles& x, const Weight* weights, int64_t outputs, float* out) {
  Multiply(threads, x, weights, outputs, [=](int64_t, int64_t row, int64_t first, const float* sums, int64_t count) {
    std::copy_n(sums, count, out + row * outputs + first);
  });
}

}  // namespace jaxspec
