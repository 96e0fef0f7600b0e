// The LM head fused with its argmax. jaxspec/ops/argmax.py defines the result, and jaxspec/noise.py the noise.
#pragma once

#include <cmath>
#include <limits>

#include "matmul.h"

namespace jaxspec {

inline uint32_t Mix(uint32_t x) {
  x = (x ^ x >> 16) * 0x85ebca6bu;
  x = (x ^ x >> 13) * 0xc2b2ae35u;
  return x ^ x >> 16;
}

inline uint32_t RandomBits(const uint32_t* key, uint32_t index) { return Mix(Mix(index + key[0]) ^ key[1]); }

inline float Gumbel(uint32_t bits) {
  const float uniform = std::min((static_cast<float>(bits >> 1) + 0.5f) * 0x1p-31f, 1 - 0x1p-24f);
  return -std::log(-std::log1p(-uniform));
}

// Gumbel(bits) <= -log(uniform), which the leading zeros bound. Most tokens lose without a logarithm being taken.
inline float GumbelBound(uint32_t bits) { return 0.7f * (__builtin_clz(bits | 1) + 1); }

struct Best {
  float score = -std::numeric_limits<float>::infinity();
  int32_t id = std::numeric_limits<int32_t>::max();

  void Offer(float other_score, int32_t other_id) {
    if (other_score > score || (other_score == score && other_id < id) || std::isnan(other_score)) {
      score = other_score;
      id = other_id;
    }
  }
};

struct ArgmaxOptions {
  const float* temperatures;  // [rows]
  const uint32_t* keys;       // [rows, 2]
  const int32_t* token_ids;   // [outputs], or null where an output's index is its id
  int64_t vocab_size;
  float soft_cap;  // 0 for none
};

template <typename Weight>
void Argmax(Threads& threads, const RowTiles& x, const Weight* weights, int64_t outputs, const ArgmaxOptions& options,
            int32_t* ids, float* scores) {
  const int64_t rows = x.live_rows.size() + x.zero_rows.size(), tasks = CountTasks(threads, x, outputs);
  std::vector<Best> winners(tasks * rows);
  Multiply(threads, x, weights, outputs, [&](int64_t task, int64_t row, int64_t first, const float* sums, int count) {
    const auto [temperatures, keys, token_ids, vocab_size, cap] = options;
    const float temperature = temperatures[row];
    GroupSums capped;
    if (cap) {
      for (int i = 0; i < count; i += kLanes) Store(capped + i, cap * Tanh(Load(sums + i) / cap));
      sums = capped;
    }
    Best best = winners[task * rows + row];
    for (int i = 0; i < count; ++i) {
      const int32_t id = token_ids ? token_ids[first + i] : first + i;
      if (id >= vocab_size) continue;
      float score = sums[i];
      if (temperature > 0) {
        const uint32_t bits = RandomBits(keys + 2 * row, id);
        if (score + temperature * GumbelBound(bits) < best.score) continue;
        score += temperature * Gumbel(bits);
      }
      if (!(score < best.score)) best.Offer(score, id);
    }
    winners[task * rows + row] = best;
  });
  for (int64_t row = 0; row < rows; ++row) {
    Best best;
    for (int64_t task = 0; task < tasks; ++task) best.Offer(winners[task * rows + row].score, winners[task * rows + row].id);
    scores[row] = best.score;
    ids[row] = best.score > -std::numeric_limits<float>::infinity() ? best.id : 0;
  }
}

}  // namespace jaxspec
