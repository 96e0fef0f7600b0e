// Divides a matmul, or one over a stack of experts, into tiles and tasks. The type of the weights computes each tile.
//
// Weights are packed in panels of kPanel outputs side by side, so they stream from memory once, in order, while the
// sums of several rows stay in registers. Each sum runs over the inputs in order, whatever the tile or the thread.
#pragma once

#include <algorithm>
#include <vector>

#include "simd.h"
#include "threads.h"

namespace jaxspec {

constexpr int kPanel = 2 * kLanes;
constexpr int kTilePanels = 4;           // A tile has up to this many panels.
constexpr int kPrefetchBytes = 4096;     // This distance is divided among the panels that are read at once.
constexpr int64_t kLeastTask = 1 << 18;  // A task should read this many weights, since it starts unprefetched.

using RowSums = float[kTilePanels * kPanel];

struct Activations {
  const float* values;  // [rows, inputs]
  int64_t rows, inputs;
  const int32_t* matrices = nullptr;  // [rows]: each row's expert. A row with a negative index counts as padding.
};

// Sorts the rows by their matrix, and divides them into tiles. All-zero rows are padding and are left out.
struct RowTiles {
  // A Share is the range [first, first + rows) of live_rows that uses one expert's matrix. A dense matmul has only one.
  struct Share {
    int64_t matrix, first, rows, tiles, tile_rows;
    // Every tile but the last is full. The first tile waits for memory, and more rows hide more of that wait.
    int64_t Top(int64_t tile) const { return first + std::min(tile * tile_rows, rows); }
  };

  RowTiles(const Activations& x, int tile_rows) {
    const auto matrix_of = [&](int64_t row) { return x.matrices ? x.matrices[row] : 0; };
    for (int64_t row = 0; row < x.rows; ++row) {
      const float* values = x.values + row * x.inputs;
      const bool zero = std::all_of(values, values + x.inputs, [](float value) { return value == 0; });
      (zero || matrix_of(row) < 0 ? zero_rows : live_rows).push_back(row);
    }
    std::sort(live_rows.begin(), live_rows.end(), [&](int64_t a, int64_t b) { return matrix_of(a) < matrix_of(b); });
    shares.push_back({live_rows.empty() ? 0 : matrix_of(live_rows[0]), 0, 0, 0, tile_rows});
    for (int64_t row : live_rows) {
      const Share last = shares.back();
      if (matrix_of(row) != last.matrix) shares.push_back({matrix_of(row), last.first + last.rows, 0, 0, tile_rows});
      shares.back().tiles = CeilDiv(++shares.back().rows, tile_rows);
    }
  }

  // Calls visit(top, end) with each tile's range of live_rows.
  template <typename Visit>
  void ForEachTile(Visit visit) const {
    for (const Share& share : shares) {
      for (int64_t tile = 0; tile < share.tiles; ++tile) visit(share.Top(tile), share.Top(tile + 1));
    }
  }

  std::vector<int64_t> live_rows, zero_rows;
  std::vector<Share> shares;
};

// Names the live rows [top, top + rows) and the panels [first_panel, first_panel + panels) of one matrix.
struct Tile {
  int64_t matrix, top, rows, first_panel, panels;
  int64_t turn, turns;  // This many tiles of rows read those panels one after another, and this is one of them.
};

// Returns memory for the calling thread's current matmul.
template <typename Item>
Item* Scratch(size_t count) {
  static thread_local std::vector<Item> items;
  items.resize(std::max(items.size(), count));
  return items.data();
}

// Below, a Product holds activations and weights in the layouts that its kernel reads. It has `rows` (a RowTiles),
// `outputs`, `inputs`, kTileRows, and Run(tile, sums), which stores the tile's results in sums[row][output].

// Returns the number of tasks. Each thread gets equally many if it can, so that even a small matrix is split evenly.
template <typename Product>
int64_t CountTasks(const Threads& threads, const Product& product) {
  const int64_t shares = product.rows.shares.size();
  const int64_t work = shares * product.rows.shares[0].tiles * product.outputs * product.inputs;
  const int64_t each = std::clamp<int64_t>(work / kLeastTask / threads.count(), 1, 16);
  return std::min(shares * CeilDiv(product.outputs, kPanel), each * threads.count());
}

// Calls take(task, row, first output, sums, count) for every block of outputs of every row. Within a task, a row's
// blocks come in ascending order.
template <typename Product, typename Take>
void Multiply(Threads& threads, const Product& product, Take take) {
  const RowTiles& rows = product.rows;
  const int64_t outputs = product.outputs, panels = CeilDiv(outputs, kPanel);
  const int64_t parts = rows.shares.size() * panels, tasks = CountTasks(threads, product);
  threads.For(tasks, [&](int64_t task) {
    static constexpr RowSums kZeros = {};
    alignas(64) RowSums sums[Product::kTileRows];
    for (int64_t part = task * parts / tasks, end = (task + 1) * parts / tasks, count; part < end; part += count) {
      const RowTiles::Share& share = rows.shares[part / panels];
      const int64_t left = std::min(end - part, panels - part % panels);
      count = CeilDiv(left, CeilDiv(left, kTilePanels));
      const int64_t first = part % panels * kPanel, width = std::min(count * kPanel, outputs - first);
      for (int64_t tile = 0; tile < share.tiles; ++tile) {
        const int64_t top = share.Top(tile), height = share.Top(tile + 1) - top;
        product.Run(Tile{share.matrix, top, height, part % panels, count, tile, share.tiles}, sums);
        for (int64_t row = 0; row < height; ++row) take(task, rows.live_rows[top + row], first, sums[row], width);
      }
      if (part >= panels) continue;
      for (int64_t row : rows.zero_rows) take(task, row, first, kZeros, width);
    }
  });
}

template <typename Product>
void Matmul(Threads& threads, const Product& product, float* out) {
  Multiply(threads, product, [&](int64_t, int64_t row, int64_t first, const float* sums, int64_t count) {
    for (int64_t i = 0; i < count; i += kLanes) Store(out + row * product.outputs + first + i, Load(sums + i), count - i);
  });
}

// Transposes a square of 16 bytes a side. Each round interleaves its halves, which compiles to vector instructions.
template <typename Item>
ALWAYS_INLINE void TransposeSquare(const Item* from, int64_t from_stride, Item* to, int64_t to_stride) {
  constexpr int kSide = 16 / sizeof(Item), kHalf = kSide * kSide / 2;
  Item square[2 * kHalf], mixed[2 * kHalf];
  for (int row = 0; row < kSide; ++row) std::memcpy(square + row * kSide, from + row * from_stride, 16);
#pragma GCC unroll 4
  for (int round = 1; round < kSide; round *= 2) {
    for (int i = 0; i < kHalf; ++i) mixed[2 * i] = square[i], mixed[2 * i + 1] = square[kHalf + i];
    std::memcpy(square, mixed, sizeof(square));
  }
  for (int row = 0; row < kSide; ++row) std::memcpy(to + row * to_stride, square + row * kSide, 16);
}

// Repacks a matrix [outputs, inputs] as [panels, inputs, kPanel].
template <typename Item>
void PackPanels(Threads& threads, const Item* matrix, int64_t outputs, int64_t inputs, Item* packed) {
  constexpr int kSide = 16 / sizeof(Item);
  const int64_t panels = CeilDiv(outputs, kPanel), tasks = threads.count();
  // Each thread packs one contiguous range, so that threads do not fault on the same huge page.
  threads.For(tasks, [=](int64_t task) {
    for (int64_t panel = panels * task / tasks; panel < panels * (task + 1) / tasks; ++panel) {
      const int64_t rows = std::min<int64_t>(kPanel, outputs - panel * kPanel);
      const Item* from = matrix + panel * kPanel * inputs;
      Item* to = packed + panel * inputs * kPanel;
      int64_t k = 0;
      for (; rows % kSide == 0 && k + kSide <= inputs; k += kSide) {
        for (int row = 0; row < rows; row += kSide) {
          TransposeSquare(from + row * inputs + k, inputs, to + k * kPanel + row, kPanel);
        }
      }
      for (; k < inputs; ++k) {
        for (int row = 0; row < rows; ++row) to[k * kPanel + row] = from[row * inputs + k];
      }
    }
  });
}

}  // namespace jaxspec
