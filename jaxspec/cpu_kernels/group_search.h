// Rounds groups of weights to 4 bits. The reference is `search_groups` in jaxspec/ops/group_search.py.
#pragma once

#include "grouped_matmul.h"

namespace jaxspec {

// The search divides a group's range into kFewestSteps + i * kStepsApart steps, for each i below kCandidates.
constexpr float kFewestSteps = 14.5f, kStepsApart = 0.25f;
constexpr int kCandidates = 12;

ALWAYS_INLINE Floats Lesser(Floats a, Floats b) { return a < b ? a : b; }
ALWAYS_INLINE Floats Greater(Floats a, Floats b) { return a > b ? a : b; }

ALWAYS_INLINE Floats RoundWithin(Floats x, Floats low, Floats high) {
  return Lesser(Greater(x, low), high) + kRounder - kRounder;
}

// Each lane holds one group. `weights` is [size, lanes], and `codes` gets the same shape.
inline void SearchLanes(const Floats* weights, int size, Ints* codes, Floats& scale, Floats& zero) {
  Floats low = {}, high = {}, zero_if_finite = {}, best_gain = {};
  for (int i = 0; i < size; ++i) {
    low = Lesser(low, weights[i]), high = Greater(high, weights[i]), zero_if_finite += 0 * weights[i];
  }
  scale = zero = Floats{};
  for (int candidate = 0; candidate < kCandidates; ++candidate) {
    const Floats inverse = high > low ? (kFewestSteps + candidate * kStepsApart) / (high - low) : Floats{};
    const Floats offset = RoundWithin(7.5f - (high + low) / 2 * inverse, Floats{}, Floats{} + 15);
    Floats products = {}, squares = {};
    for (int i = 0; i < size; ++i) {
      const Floats level = RoundWithin(weights[i] * inverse, -offset, 15 - offset);
      products += level * weights[i], squares += level * level;
    }
    const Floats fitted = products / Greater(squares, Floats{} + 1), gain = fitted * products;
    const Ints is_better = gain > best_gain;
    best_gain = is_better ? gain : best_gain, scale = is_better ? fitted : scale, zero = is_better ? offset : zero;
  }
  const Floats inverse = scale > 0 ? 1 / scale : Floats{};
  for (int i = 0; i < size; ++i) {
    codes[i] = __builtin_convertvector(RoundWithin(weights[i] * inverse, -zero, 15 - zero) + zero, Ints);
  }
  scale += zero_if_finite;
}

// Takes weights [groups, size], and stores codes [groups, size / 2], scales [groups] and zeros [groups].
inline void SearchGroups(Threads& threads, const float* weights, int64_t groups, int size, uint8_t* codes, float* scales,
                         uint8_t* zeros) {
  constexpr int64_t kTaskGroups = 512;
  threads.For(CeilDiv(groups, kTaskGroups), [=](int64_t task) {
    for (int64_t first = task * kTaskGroups; first < std::min(groups, (task + 1) * kTaskGroups); first += kLanes) {
      const int lanes = std::min<int64_t>(kLanes, groups - first);
      Floats across[kLargestGroup] = {}, scale, zero;
      Ints chosen[kLargestGroup];
      for (int lane = 0; lane < lanes; ++lane) {
        for (int i = 0; i < size; ++i) across[i][lane] = weights[(first + lane) * size + i];
      }
      SearchLanes(across, size, chosen, scale, zero);
      for (int word = 0; word < size / 8; ++word) {
        Words nibbles = {};
        for (int i = 0; i < 8; ++i) nibbles |= (Words)chosen[8 * word + i] << 4 * i;
        for (int lane = 0; lane < lanes; ++lane) {
          const uint32_t eight = nibbles[lane];
          std::memcpy(codes + (first + lane) * size / 2 + 4 * word, &eight, 4);
        }
      }
      for (int lane = 0; lane < lanes; ++lane) scales[first + lane] = scale[lane], zeros[first + lane] = zero[lane];
    }
  });
}

}  // namespace jaxspec
