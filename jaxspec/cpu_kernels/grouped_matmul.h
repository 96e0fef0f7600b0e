// Multiplies by 4- or 8-bit weights in groups, with integer dot products. jaxspec/numerics/groups.py defines the weights.
//
// Each row of activations is rounded to int8 by itself, with a scale for each group, and the groups' products are
// added in float32, in order. So a row's result does not depend on the other rows.
#pragma once

#include <array>

#include "integer_dot.h"
#include "tiling.h"

namespace jaxspec {

constexpr int kLargestGroup = 64, kLargestFp4Group = 32;

// The words are [panels, groups, 1 + words of codes, kPanel]. A group's first word holds the top 24 bits of its float32
// scale, and its zero point in the lowest byte.
template <int kBits>
struct Grouped {
  const uint32_t* words;
  int64_t outputs, group;
  int64_t terms;  // An activation is a sum of this many int8 terms. Each rounds what the terms before it left over.
  bool is_fp4 = false;  // If this is true, the codes pass through Fp4AsIntegers, and the scale and zero point suit that.

  int64_t GroupWords() const { return (1 + group * kBits / 32) * kPanel; }
};

template <int kBits>
void TakeRow(const Grouped<kBits>& weights, int64_t row, int64_t inputs, float* out) {
  const uint32_t* words = weights.words + row / kPanel * (inputs / weights.group) * weights.GroupWords() + row % kPanel;
  for (int64_t first = 0; first < inputs; first += weights.group, words += weights.GroupWords()) {
    const uint32_t scale_bits = words[0] & ~0xffu;
    for (int bit = 0; bit < weights.group * kBits; bit += kBits) {
      const uint32_t stored = words[(1 + bit / 32) * kPanel] >> bit % 32 & ((1 << kBits) - 1);
      const int code = weights.is_fp4 ? Fp4AsIntegers(Words{stored})[0] & 0xff : stored;
      *out++ = Load<float>(&scale_bits) * (code - static_cast<int>(words[0] & 0xff));
    }
  }
}

// Holds one group of one row's activations. For 4-bit weights, each 8 values are in the order 0, 2, 4, 6, 1, 3, 5, 7,
// which is that of a word's low nibbles and then its high ones.
struct RoundedGroup {
  int8_t values[kLargestGroup];
  float scale, sum;
  int16_t centring[2];  // These are -8 times the sums of the first two and of the last two of every four values.
};

// Rounds a group of activations, and leaves the rounding errors in `x`. A value that is not finite gives such a scale.
template <int kBits>
ALWAYS_INLINE void RoundGroup(float (&x)[kLargestGroup], RoundedGroup& to) {
  int32_t largest_bits = 0;  // As an integer, NaN is larger than every number.
  for (float value : x) largest_bits = std::max(largest_bits, Load<int32_t>(&value) & 0x7fffffff);
  const float largest = Load<float>(&largest_bits), scale = largest / 127;
  const float inverse = largest > 0x1p-100f ? 127 / largest : 0;
  int8_t rounded[kLargestGroup], ordered[kLargestGroup];
  for (int i = 0; i < kLargestGroup; ++i) {
    const float shifted = x[i] * inverse + kRounder;
    rounded[i] = Load<int32_t>(&shifted);
    x[i] -= (shifted - kRounder) * scale;
  }
  for (int first = 0; first < kLargestGroup; first += 8) {
    for (int i = 0; i < 8; ++i) ordered[first + i] = rounded[first + (kBits == 4 ? i % 4 * 2 + i / 4 : i)];
  }
  int sums[2] = {};
  for (int first = 0; first < kLargestGroup; first += 4) {
    const int32_t four = Load<int32_t>(ordered + first);
    const auto value = [=](int byte) { return static_cast<int32_t>(static_cast<uint32_t>(four) << (24 - 8 * byte)) >> 24; };
    sums[0] += value(0) + value(1), sums[1] += value(2) + value(3);
  }
  std::memcpy(to.values, ordered, sizeof ordered);
  to.scale = scale, to.sum = sums[0] + sums[1];
  to.centring[0] = -8 * sums[0], to.centring[1] = -8 * sums[1];
}

// Adds the products of one group of one panel to the rows' sums, which are sizeof(RowSums) apart.
template <int kBits, bool kIsFp4, int kRows>
ALWAYS_INLINE void AddGroup(const RoundedGroup* x, const uint32_t* weights, int words, int64_t ahead, float* out) {
  using Sum = Dot<kBits>;
  constexpr int kParts = 8 / kBits;
  constexpr uint32_t kMask = kBits == 4 ? 0x0f0f0f0fu : ~0u;
  const auto prefetch = [&](const uint32_t* from) {
    for (int line = 0; line < kPanel; line += 16) __builtin_prefetch(from + ahead + line);
  };
  typename Sum::Sums sums[kRows][2];
#pragma GCC unroll 16
  for (int row = 0; row < kRows; ++row) sums[row][0] = sums[row][1] = Sum::Start(Load<uint32_t>(x[row].centring));
  prefetch(weights);
  int64_t word = 0;
  do {
    const uint32_t* from = weights + (1 + word) * kPanel;
    prefetch(from);
#pragma GCC unroll 2
    for (int part = 0; part < kParts; ++part) {
      asm volatile("" ::: "memory");  // Loading the words again leaves two more registers for the sums.
      Words codes[2] = {Load<Words>(from) >> 4 * part & kMask, Load<Words>(from + kLanes) >> 4 * part & kMask};
      if (kIsFp4) codes[0] = Fp4AsIntegers(codes[0]), codes[1] = Fp4AsIntegers(codes[1]);
#pragma GCC unroll 16
      for (int row = 0; row < kRows; ++row) {
        const uint32_t four = Load<uint32_t>(x[row].values + 4 * (kParts * word + part));
        sums[row][0] = Sum::Add(sums[row][0], codes[0], four);
        sums[row][1] = Sum::Add(sums[row][1], codes[1], four);
      }
    }
  } while (++word < words);
#pragma GCC unroll 2
  for (int half = 0; half < 2; ++half) {
    const Words header = Load<Words>(weights + half * kLanes);
    const Floats scales = (Floats)(header & ~0xffu);
    const Floats offsets = __builtin_convertvector(Sum::kOffset - (Ints)(header & 0xffu), Floats);
#pragma GCC unroll 16
    for (int row = 0; row < kRows; ++row) {
      // These integers are below 2^24, so float32 holds them exactly.
      const Floats exact = AddProduct(__builtin_convertvector(Sum::Finish(sums[row][half]), Floats), offsets, x[row].sum);
      float* to = out + row * kTilePanels * kPanel + half * kLanes;
      Store(to, AddProduct(Load(to), exact, scales * x[row].scale));
    }
  }
}

// Does the same for several panels, which are `stride` words apart.
template <int kBits, bool kIsFp4, int kRows>
void AddPanels(const RoundedGroup* x, const uint32_t* weights, int64_t panels, int64_t stride, int words, int64_t ahead,
               float* out) {
  for (int64_t panel = 0; panel < panels; ++panel) {
    AddGroup<kBits, kIsFp4, kRows>(x, weights + panel * stride, words, ahead, out + panel * kPanel);
  }
}

template <int kBits, bool kIsFp4, size_t... kRows>
constexpr auto AddPanelsByRows(std::index_sequence<kRows...>) { return std::array{&AddPanels<kBits, kIsFp4, kRows + 1>...}; }

// Holds each tile's rows as [groups, terms, rows]. A tile's float32 sums stay in memory, and all its rows use a group
// of weights before the next is read. So the weights keep streaming, even when the rows do not fit in registers.
template <int kBits>
struct GroupedProduct {
  static constexpr int kTileRows = 2 * kDotRows;

  GroupedProduct(Threads& threads, const Activations& x, const Grouped<kBits>& weights)
      : rows(x, kTileRows), weights(weights), outputs(weights.outputs), inputs(x.inputs), groups(inputs / weights.group),
        rounded(Scratch<RoundedGroup>(rows.live_rows.size() * groups * weights.terms)) {
    std::vector<std::pair<int64_t, int64_t>> tiles;
    rows.ForEachTile([&](int64_t top, int64_t end) { tiles.emplace_back(top, end); });
    threads.For(tiles.size(), [&](int64_t tile) {
      const auto [top, end] = tiles[tile];
      for (int64_t row = top; row < end; ++row) {
        RoundedGroup* to = rounded + top * groups * weights.terms + row - top;
        for (int64_t first = 0; first < inputs; first += weights.group) {
          alignas(64) float values[kLargestGroup];
          for (int i = 0; i < kLargestGroup; i += kLanes) {
            const int64_t left = std::max<int64_t>(weights.group - i, 0);
            Store(values + i, left ? Load(x.values + rows.live_rows[row] * inputs + first + i, left) : Floats{});
          }
          for (int64_t term = 0; term < weights.terms; ++term, to += end - top) RoundGroup<kBits>(values, *to);
        }
      }
    });
  }

  void Run(const Tile& tile, RowSums* sums) const {
    static constexpr auto kAddIntegers = AddPanelsByRows<kBits, false>(std::make_index_sequence<kDotRows>());
    static constexpr auto kAddFp4 = AddPanelsByRows<4, true>(std::make_index_sequence<kDotRows>());
    const auto& add = weights.is_fp4 ? kAddFp4 : kAddIntegers;
    const int64_t group_words = weights.GroupWords(), panel_words = groups * group_words;
    const int64_t words = group_words / kPanel - 1, ahead = kPrefetchBytes / 4 / tile.panels;
    const int64_t upper = tile.rows > kDotRows ? tile.rows / 2 : tile.rows, lower = tile.rows - upper;
    const uint32_t* first = weights.words + (tile.matrix * CeilDiv(outputs, kPanel) + tile.first_panel) * panel_words;
    const RoundedGroup* x = rounded + tile.top * groups * weights.terms;
    std::memset(sums, 0, tile.rows * sizeof(RowSums));
    for (int64_t group = 0; group < groups; ++group) {
      for (int64_t term = 0; term < weights.terms; ++term, x += tile.rows) {
        const uint32_t* from = first + group * group_words;
        add[upper - 1](x, from, tile.panels, panel_words, words, ahead, sums[0]);
        if (lower) add[lower - 1](x + upper, from, tile.panels, panel_words, words, ahead, sums[upper]);
      }
    }
  }

  RowTiles rows;
  Grouped<kBits> weights;
  int64_t outputs, inputs, groups;
  RoundedGroup* rounded;
};

template <int kBits>
GroupedProduct<kBits> ProductOf(Threads& threads, const Activations& x, const Grouped<kBits>& weights) {
  return {threads, x, weights};
}

}  // namespace jaxspec
