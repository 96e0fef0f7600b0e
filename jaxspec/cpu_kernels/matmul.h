// Multiplies by weights [panels, inputs, kPanel] that are widened to float32 as they are read, with float32 sums.
#pragma once

#include "tiling.h"

namespace jaxspec {

constexpr int kFloatRows = kRegisters * 3 / 8;  // Each row takes two registers. With more rows, GCC would spill.
constexpr int kRun = 16;                        // A tile stores each row in runs of this many inputs: one cache line.

template <typename Weight>
struct Packed {
  const Weight* values;
  const float* scales;  // [matrices, outputs] for int8 weights, and otherwise null
  int64_t outputs;      // Each matrix has this many outputs. For a single matrix, a call may ask for fewer.
};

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

// Stores a panel's two vectors of sums in the order of its outputs.
template <typename Weight, size_t... kLane>
ALWAYS_INLINE void StoreInOrder(float* to, Floats low, Floats high, std::index_sequence<kLane...>) {
  Store(to, Shuffle<Weight::Lane(kLane)...>(low, high));
  Store(to + kLanes, Shuffle<Weight::Lane(kLanes + kLane)...>(low, high));
}

// Says what a tile prefetches beyond its own panels: `stride` more bytes for each input of each panel.
struct Ahead {
  const char* start;
  int64_t stride;
};

template <typename Weight, int kRows, int kPanels>
__attribute__((noinline)) void MultiplyTile(const float* x, const Weight* weights, int64_t inputs, RowSums* out,
                                            int first_panel, Ahead ahead) {
  const char* later = ahead.start + first_panel * inputs * ahead.stride;
  weights += first_panel * inputs * kPanel;
  Floats sums[kRows][kPanels][2] = {};
  for (int64_t k = 0; k < inputs; ++k) {
    const float* column = x + k + (k & -kRun) * (kRows - 1);
    if constexpr (2 * kRows >= kFloatRows) __builtin_prefetch(later + k * kPanels * ahead.stride, 0, 2);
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
void MultiplyPanels(const float* x, const Weight* weights, int first, int end, int64_t inputs, RowSums* out,
                    Ahead ahead) {
  for (; first + kPanels <= end; first += kPanels) {
    MultiplyTile<Weight, kRows, kPanels>(x, weights, inputs, out, first, ahead);
  }
  if constexpr (kPanels > 1) MultiplyPanels<Weight, kRows, kPanels - 1>(x, weights, first, end, inputs, out, ahead);
}

// Picks the kernel for this number of rows. With few rows, there are registers for several panels at once, which keeps
// more loads in flight.
template <typename Weight, int kRows = kFloatRows>
void MultiplyRows(const float* x, int rows, const Weight* weights, int panels, int64_t inputs, RowSums* out,
                  Ahead ahead) {
  if constexpr (kRows > 1) {
    if (rows < kRows) return MultiplyRows<Weight, kRows - 1>(x, rows, weights, panels, inputs, out, ahead);
  }
  constexpr int kAtOnce = 5 * kRows <= kFloatRows ? 4 : 2 * kRows < kFloatRows ? 2 : 1;
  MultiplyPanels<Weight, kRows, kAtOnce>(x, weights, 0, panels, inputs, out, ahead);
}

// Holds each tile's rows as [runs, rows, kRun].
template <typename Weight>
struct FloatProduct {
  static constexpr int kTileRows = kFloatRows;

  FloatProduct(const Activations& x, const Packed<Weight>& weights)
      : rows(x, kTileRows), weights(weights), outputs(weights.outputs), inputs(x.inputs),
        padded_inputs(CeilDiv(inputs, kRun) * kRun), values(Scratch<float>(rows.live_rows.size() * padded_inputs)) {
    rows.ForEachTile([&](int64_t top, int64_t end) {
      for (int64_t row = top; row < end; ++row) {
        const float* from = x.values + rows.live_rows[row] * inputs;
        float* to = values + top * padded_inputs + (row - top) * kRun;
        for (int64_t k = 0; k < inputs; k += kLanes) {
          Store(to + k / kRun * kRun * (end - top) + k % kRun, Load(from + k, inputs - k));
        }
      }
    });
  }

  void Run(const Tile& tile, RowSums* sums) const {
    const int64_t first = tile.first_panel * kPanel, width = std::min(tile.panels * kPanel, outputs - first);
    const Weight* panels = weights.values + (tile.matrix * CeilDiv(outputs, kPanel) * kPanel + first) * inputs;
    // The first of several tiles would wait for memory, which would then be idle during the others. So each of them
    // prefetches its share of the next panels.
    const int64_t stride = tile.turns > 1 ? CeilDiv(kPanel * sizeof(Weight), tile.turns) : 0;
    const char* next = reinterpret_cast<const char*>(stride ? panels + tile.panels * inputs * kPanel : panels);
    const Ahead ahead{next + tile.turn * tile.panels * inputs * kPanel * sizeof(Weight) / tile.turns, stride};
    MultiplyRows(values + tile.top * padded_inputs, tile.rows, panels, tile.panels, inputs, sums, ahead);
    if (!weights.scales) return;
    const float* scales = weights.scales + tile.matrix * outputs + first;
    for (int64_t row = 0; row < tile.rows; ++row) {
      for (int64_t i = 0; i < width; ++i) sums[row][i] *= scales[i];
    }
  }

  RowTiles rows;
  Packed<Weight> weights;
  int64_t outputs, inputs, padded_inputs;
  float* values;
};

template <typename Weight>
FloatProduct<Weight> ProductOf(Threads&, const Activations& x, const Packed<Weight>& weights) { return {x, weights}; }

}  // namespace jaxspec
