// The argmax with Gumbel noise, both over stored logits and fused with the LM head.
// The reference is jaxspec/ops/argmax.py, and the noise is that of jaxspec/numerics/noise.py.
#pragma once

#include <cmath>
#include <limits>

#include "tiling.h"

namespace jaxspec {

inline Words Mix(Words x) {
  x = (x ^ x >> 16) * 0x85ebca6bu;
  x = (x ^ x >> 13) * 0xc2b2ae35u;
  return x ^ x >> 16;
}

inline Words RandomBits(const uint32_t* key, Ints ids) { return Mix(Mix((Words)ids + key[0]) ^ key[1]); }

inline float Gumbel(uint32_t bits) {
  const float uniform = std::min((static_cast<float>(bits >> 1) + 0.5f) * 0x1p-31f, 1 - 0x1p-24f);
  return -std::log(-std::log1p(-uniform));
}

// Returns a cheap upper bound on Gumbel(bits), so that most tokens are ruled out without computing a logarithm.
// The noise is at most -log(uniform), which in turn is bounded by the float's exponent.
inline Floats GumbelBound(Words bits) {
  const Ints exponent = ((Ints)__builtin_convertvector((Ints)(bits >> 1), Floats) >> 23) - 127;
  return 0.7f * __builtin_convertvector(32 - exponent, Floats);
}

struct ArgmaxOptions {
  const float* temperatures;  // [rows]
  const uint32_t* keys;       // [rows, 2]
  const int32_t* token_ids;   // [outputs], or null where an output's index is its id
  int64_t vocab_size;
  float soft_cap;  // 0 means no cap.
};

// Tracks the two highest scores of a row, and the id of the highest. The lowest id wins a tie, and a NaN always wins.
struct Best {
  static constexpr float kNothing = -std::numeric_limits<float>::infinity();
  float score = kNothing, runner_up = kNothing;
  int32_t id = std::numeric_limits<int32_t>::max();

  int32_t Winner() const { return score > kNothing ? id : 0; }

  void Offer(float other_score, int32_t other_id) {
    runner_up = std::max(runner_up, std::min(score, other_score));
    if (other_score > score || (other_score == score && other_id < id) || std::isnan(other_score)) {
      score = other_score;
      id = other_id;
    }
  }

  // Updates the best scores with a row's outputs [first, first + count), after the soft cap and the noise.
  ALWAYS_INLINE void Scan(const ArgmaxOptions& options, int64_t row, int64_t first, const float* sums, int count) {
    const auto [temperatures, keys, token_ids, vocab_size, cap] = options;
    const float temperature = temperatures[row];
    for (int at = 0; at < count; at += kLanes) {
      const int lanes = std::min(kLanes, count - at);
      const Floats products = Load(sums + at, lanes), logits = cap ? cap * Tanh(products / cap) : products;
      Ints candidates = kLaneIndices + static_cast<int32_t>(first + at);
      if (token_ids && lanes == kLanes) candidates = Load<Ints>(token_ids + first + at);
      if (token_ids && lanes < kLanes) std::memcpy(&candidates, token_ids + first + at, lanes * sizeof(int32_t));
      const Words bits = temperature > 0 ? RandomBits(keys + 2 * row, candidates) : Words{};
      const Floats bounds = temperature > 0 ? logits + temperature * GumbelBound(bits) : logits;
      if (All((bounds < runner_up) | ((bounds == runner_up) & (candidates > id)))) continue;
      for (int i = 0; i < lanes; ++i) {
        if (candidates[i] >= vocab_size || bounds[i] < runner_up) continue;
        Offer(temperature > 0 ? logits[i] + temperature * Gumbel(bits[i]) : logits[i], candidates[i]);
      }
    }
  }
};

template <typename Product>
void Argmax(Threads& threads, const Product& product, const ArgmaxOptions& options, int32_t* ids, float* scores) {
  const int64_t rows = product.rows.live_rows.size() + product.rows.zero_rows.size();
  const int64_t tasks = CountTasks(threads, product);
  std::vector<Best> winners(tasks * rows);
  Multiply(threads, product, [&](int64_t task, int64_t row, int64_t first, const float* sums, int count) {
    Best best = winners[task * rows + row];
    best.Scan(options, row, first, sums, count);
    winners[task * rows + row] = best;
  });
  for (int64_t row = 0; row < rows; ++row) {
    Best best;
    for (int64_t task = 0; task < tasks; ++task) best.Offer(winners[task * rows + row].score, winners[task * rows + row].id);
    scores[row] = best.score;
    ids[row] = best.Winner();
  }
}

}  // namespace jaxspec
