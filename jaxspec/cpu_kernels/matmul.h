// Multiplies x [rows, inputs] by packed weights [panels, inputs, kPanel], or by a stack of experts, with float32 sums.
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
constexpr int kTileRows = kRegisters * 3 / 8;  // Each row takes two registers. With more rows, GCC would spill.
constexpr int kGroup = 4;                      // Up to this many panels are multiplied together.
constexpr int kRun = 16;                       // A tile stores each row in runs of this many inputs: one cache line.
constexpr int kPrefetchBytes = 4096;           // This distance is divided among the panels that are read at once.
constexpr int64_t kLeastTask = 1 << 18;        // A task should read this many weights, since it starts unprefetched.

template <typename Weight>
struct Packed {
  const Weight* values;
  const float* scales;  // [matrices, outputs] for int8 weights, and otherwise null
  int64_t outputs;      // Each matrix has this many outputs. For a single matrix, a call may ask for fewer.
};

template <typename Weight>
void PackPanels(Threads& threads, const Weight* matrix, int64_t outputs, int64_t inputs, Weight* packed) {
  constexpr int64_t kBlock = 64;
  const int64_t panels = CeilDiv(outputs, kPanel), tasks = threads.count();
  // Each thread packs one contiguous range, so that threads do not fault on the same huge page.
  threads.For(tasks, [=](int64_t task) {
    for (int64_t panel = panels * task / tasks; panel < panels * (task + 1) / tasks; ++panel) {
      for (int64_t block = 0, first = panel * kPanel; block < inputs; block += kBlock) {
        for (int64_t row = first; row < std::min(outputs, first + kPanel); ++row) {
          for (int64_t k = block; k < std::min(inputs, block + kBlock); ++k) {
            packed[(panel * inputs + k) * kPanel + row - first] = matrix[row * inputs + k];
          }
        }
      }
    }
  });
}

template <typename Weight>
void TakeRow(const Packed<Weight>& weights, int64_t row, int64_t inputs, float* out) {
  const float scale = weights.scales ? weights.scales[row] : 1;
  for (int64_t k = 0; k < inputs; ++k) {
    Floats wide[2];
    Weight::Widen(weights.values + (row / kPanel * inputs + k) * kPanel, wide);
    const int lane = Weight::Lane(row % kPanel);
    out[k] = wide[lane / kLanes][lane % kLanes] * scale;
  }
}

// Holds the rows of x, regrouped in tiles of [runs, rows, kRun]. All-zero rows are padding and are left out.
struct RowTiles {
  // A Share is the range [first, first + rows) of live_rows that uses one expert's matrix. A dense matmul has only one.
  struct Share {
    int64_t matrix, first, rows;
    int64_t Tiles() const { return CeilDiv(rows, kTileRows); }
    int64_t Top(int64_t tile) const { return first + tile * rows / Tiles(); }
  };

  // `matrices` [rows] gives the index of each row's matrix. A row with a negative index counts as padding.
  RowTiles(const float* x, int64_t rows, int64_t inputs, const int32_t* matrices = nullptr)
      : inputs(inputs), padded_inputs(CeilDiv(inputs, kRun) * kRun) {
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
    scratch.resize(std::max(scratch.size(), live_rows.size() * padded_inputs));
    values = scratch.data();
    for (const Share& share : shares) {
      for (int64_t tile = 0; tile < share.Tiles(); ++tile) Interleave(x, share.Top(tile), share.Top(tile + 1));
    }
  }

  void Interleave(const float* x, int64_t top, int64_t end) {
    for (int64_t row = top; row < end; ++row) {
      const float* from = x + live_rows[row] * inputs;
      float* to = values + top * padded_inputs + (row - top) * kRun;
      for (int64_t k = 0; k < inputs; k += kLanes) {
        Store(to + k / kRun * kRun * (end - top) + k % kRun, Load(from + k, inputs - k));
      }
    }
  }

  int64_t inputs, padded_inputs;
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
    const float* column = x + k + (k & -kRun) * (kRows - 1);
#pragma GCC unroll 4
    for (int panel = 0; panel < kPanels; ++panel) {
      const Weight* next = weights + (panel * inputs + k) * kPanel;
      __builtin_prefetch(reinterpret_cast<const char*>(next) + kPrefetchBytes / kPanels);
      Floats wide[2];
      Weight::Widen(next, wide);
#pragma GCC unroll 16
      for (int row = 0; row < kRows; ++row) {
        sums[row][panel][0] = AddProduct(sums[row][panel][0], wide[0], column[row * kRun]);
        sums[row][panel][1] = AddProduct(sums[row][panel][1], wide[1], column[row * kRun]);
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

// Multiplies by the panels [first, end), kPanels at a time, and then by the remainder in smaller groups.
template <typename Weight, int kRows, int kPanels>
void MultiplyPanels(const float* x, const Weight* weights, int first, int end, int64_t inputs, GroupSums* out) {
  for (; first + kPanels <= end; first += kPanels) MultiplyTile<Weight, kRows, kPanels>(x, weights, inputs, out, first);
  if constexpr (kPanels > 1) MultiplyPanels<Weight, kRows, kPanels - 1>(x, weights, first, end, inputs, out);
}

// Picks the kernel for this number of rows. With few rows, there are registers for several panels at once, which keeps
// more loads in flight.
template <typename Weight, int kRows = kTileRows>
void MultiplyGroup(const float* x, int rows, const Weight* weights, int panels, int64_t inputs, GroupSums* out) {
  if constexpr (kRows > 1) {
    if (rows < kRows) return MultiplyGroup<Weight, kRows - 1>(x, rows, weights, panels, inputs, out);
  }
  constexpr int kAtOnce = 5 * kRows <= kTileRows ? 4 : 2 * kRows < kTileRows ? 2 : 1;
  MultiplyPanels<Weight, kRows, kAtOnce>(x, weights, 0, panels, inputs, out);
}

// Returns the number of tasks. Each thread gets equally many if it can, so that even a small matrix is split evenly.
inline int64_t CountTasks(const Threads& threads, const RowTiles& x, int64_t outputs) {
  const int64_t shares = x.shares.size(), work = shares * x.shares[0].Tiles() * outputs * x.inputs;
  const int64_t each = std::clamp<int64_t>(work / kLeastTask / threads.count(), 1, 16);
  return std::min(shares * CeilDiv(outputs, kPanel), each * threads.count());
}

// Calls take(task, row, first output, sums, count) for every block of outputs of every row. Within a task, a row's
// blocks come in ascending order.
template <typename Weight, typename Take>
void Multiply(Threads& threads, const RowTiles& x, const Packed<Weight>& weights, Take take) {
  const int64_t outputs = weights.outputs, panels = CeilDiv(outputs, kPanel);
  const int64_t parts = x.shares.size() * panels, tasks = CountTasks(threads, x, outputs);
  threads.For(tasks, [&](int64_t task) {
    static constexpr GroupSums kZeros = {};
    GroupSums sums[kTileRows];
    for (int64_t part = task * parts / tasks, end = (task + 1) * parts / tasks, count; part < end; part += count) {
      const RowTiles::Share& share = x.shares[part / panels];
      const int64_t left = std::min(end - part, panels - part % panels);
      count = CeilDiv(left, CeilDiv(left, kGroup));
      const int64_t first = part % panels * kPanel, width = std::min(count * kPanel, outputs - first);
      const Weight* group = weights.values + (share.matrix * panels * kPanel + first) * x.inputs;
      const float* scales = weights.scales ? weights.scales + share.matrix * outputs + first : nullptr;
      for (int64_t tile = 0; tile < share.Tiles(); ++tile) {
        const int64_t top = share.Top(tile), height = share.Top(tile + 1) - top;
        MultiplyGroup(x.values + top * x.padded_inputs, height, group, count, x.inputs, sums);
        for (int64_t row = 0; row < height; ++row) {
          for (int64_t i = 0; scales && i < width; ++i) sums[row][i] *= scales[i];
          take(task, x.live_rows[top + row], first, sums[row], width);
        }
      }
      if (part >= panels) continue;
      for (int64_t row : x.zero_rows) take(task, row, first, kZeros, width);
    }
  });
}

template <typename Weight>
void Matmul(Threads& threads, const RowTiles& x, const Packed<Weight>& weights, float* out) {
  Multiply(threads, x, weights, [&](int64_t, int64_t row, int64_t first, const float* sums, int64_t count) {
    for (int64_t i = 0; i < count; i += kLanes) Store(out + row * weights.outputs + first + i, Load(sums + i), count - i);
  });
}

}  // namespace jaxspec
