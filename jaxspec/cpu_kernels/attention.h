// Paged attention in float32. jaxspec/ops/attention.py defines the result.
#pragma once

#include <algorithm>
#include <limits>
#include <vector>

#include "simd.h"
#include "threads.h"

namespace jaxspec {

struct Attention {
  const float* queries;       // [batch, width, heads, dim]
  const float* pages;         // [pages, 2, kv_heads, page_size, dim]; page_size is a multiple of kLanes
  const int32_t* page_table;  // [batch, table_width]
  const int32_t *starts, *counts;  // [batch]
  const int32_t* anchors;          // [batch], or null
  float* out;                      // [batch, width, heads, dim], zeroed
  int64_t batch, width, heads, kv_heads, dim, page_size, table_width;
  int64_t window;  // 0 for none
  float scale;
  bool causal;

  // A task is up to kBlock queries that share a KV head, so each page is read once for all of them.
  static constexpr int kBlock = 16;

  void Run(Threads& threads) const {
    const int64_t blocks = CeilDiv(width * heads / kv_heads, kBlock);
    threads.For(batch * kv_heads * blocks, [&](int64_t task) {
      const int64_t row = task / blocks / kv_heads, kv_head = task / blocks % kv_heads, first = task % blocks * kBlock;
      dim % kLanes ? Attend<true>(row, kv_head, first) : Attend<false>(row, kv_head, first);
    });
  }

 private:
  struct Query {
    int64_t offset;      // in `queries` and `out`
    int64_t begin, end;  // the positions that it sees
    float* weights;      // by position, from the block's first visible position
  };

  // kLanes keys (half 0) or values (half 1), from a position that is a multiple of kLanes.
  const float* Find(int64_t row, int64_t kv_head, int half, int64_t position) const {
    const int64_t page = page_table[row * table_width + position / page_size];
    return pages + (((page * 2 + half) * kv_heads + kv_head) * page_size + position % page_size) * dim;
  }

  // Pages are scattered, so the processor cannot guess the next one.
  void Prefetch(const float* run) const {
    for (int64_t i = 0; i < kLanes * dim; i += 16) __builtin_prefetch(run + i);
  }

  template <bool kRagged>
  ALWAYS_INLINE Floats LoadDims(const float* head, int64_t first) const {
    if (!kRagged || first + kLanes <= dim) return Load(head + first);
    Floats part = {};
    std::memcpy(&part, head + first, (dim - first) * sizeof(float));
    return part;
  }

  template <bool kRagged>
  void Attend(int64_t row, int64_t kv_head, int64_t first) const {
    const int64_t group = heads / kv_heads, count = std::min<int64_t>(kBlock, counts[row] * group - first);
    if (count <= 0) return;
    const int64_t length = std::min<int64_t>(starts[row] + counts[row], table_width * page_size);
    Query block[kBlock];
    for (int64_t i = 0; i < count; ++i) {
      const int64_t token = (first + i) / group, position = starts[row] + token;
      block[i].offset = ((row * width + token) * heads + kv_head * group + (first + i) % group) * dim;
      block[i].end = causal ? std::min(position + 1, length) : length;
      const int64_t measured_from = anchors ? std::min<int64_t>(position, anchors[row]) : position;
      block[i].begin = window ? std::clamp<int64_t>(measured_from + 1 - window, 0, block[i].end) : 0;
    }
    const int64_t begin = block[0].begin / kLanes * kLanes, end = block[count - 1].end;
    if (end <= begin) return;
    const int64_t span = CeilDiv(end - begin, kLanes) * kLanes, padded_dim = CeilDiv(dim, kLanes) * kLanes;
    static thread_local std::vector<float> scratch;
    scratch.resize(std::max<size_t>(scratch.size(), kLanes * dim + count * (padded_dim + span)));
    float* const last_values = scratch.data();       // [kLanes, dim]
    float* const sums = last_values + kLanes * dim;  // [count, padded_dim]
    std::fill_n(sums, count * padded_dim, 0.0f);
    for (int64_t i = 0; i < count; ++i) block[i].weights = sums + count * padded_dim + i * span;

    for (int64_t at = begin; at < end; at += kLanes) {
      const float* keys = Find(row, kv_head, 0, at);
      Prefetch(at + kLanes < end ? Find(row, kv_head, 0, at + kLanes) : Find(row, kv_head, 1, begin));
      for (int64_t i = 0; i < count; ++i) {
        Store(block[i].weights + at - begin, Score<kRagged>(queries + block[i].offset, keys));
      }
    }
    float totals[kBlock];
    for (int64_t i = 0; i < count; ++i) {
      totals[i] = Exponentiate(block[i].weights, span, block[i].begin - begin, block[i].end - begin);
    }
    for (int64_t at = begin; at < end; at += kLanes) {
      const float* values = Find(row, kv_head, 1, at);
      if (at + kLanes < end) Prefetch(Find(row, kv_head, 1, at + kLanes));
      if (at + kLanes > end) {  // What lies past the end may be NaN, which a zero weight would not cancel.
        std::fill(std::copy_n(values, (end - at) * dim, last_values), last_values + kLanes * dim, 0.0f);
        values = last_values;
      }
      for (int64_t i = 0; i < count; ++i) Blend<kRagged>(block[i].weights + at - begin, values, sums + i * padded_dim);
    }
    for (int64_t i = 0; i < count; ++i) {
      for (int64_t d = 0; d < dim; ++d) out[block[i].offset + d] = sums[i * padded_dim + d] / totals[i];
    }
  }

  template <bool kRagged>
  ALWAYS_INLINE Floats Score(const float* query, const float* keys) const {
    Floats products[kLanes] = {};
    for (int64_t d = 0; d < dim; d += kLanes) {
      const Floats part = LoadDims<kRagged>(query, d);
#pragma GCC unroll 16
      for (int key = 0; key < kLanes; ++key) products[key] += part * LoadDims<kRagged>(keys + key * dim, d);
    }
    return SumEach(products) * scale;
  }

  // Turns scores [span] into unnormalised weights, zero outside [begin, end), and returns their sum.
  static float Exponentiate(float* scores, int64_t span, int64_t begin, int64_t end) {
    constexpr float kHidden = -std::numeric_limits<float>::infinity();
    std::fill(scores, scores + begin, kHidden);
    std::fill(scores + end, scores + span, kHidden);
    Floats tops = Load(scores), totals = {};
    for (int64_t at = kLanes; at < span; at += kLanes) tops = Load(scores + at) > tops ? Load(scores + at) : tops;
    float top = kHidden, total = 0;
    for (int lane = 0; lane < kLanes; ++lane) top = tops[lane] > top ? tops[lane] : top;
    for (int64_t at = 0; at < span; at += kLanes) {
      const Floats weights = Exp(Load(scores + at) - top);
      Store(scores + at, weights);
      totals += weights;
    }
    for (int lane = 0; lane < kLanes; ++lane) total += totals[lane];
    return total;
  }

  template <bool kRagged>
  ALWAYS_INLINE void Blend(const float* weights, const float* values, float* sums) const {
    for (int64_t d = 0; d < dim; d += kLanes) {
      Floats chains[2] = {Load(sums + d), {}};  // Two chains hide the latency of the additions.
#pragma GCC unroll 16
      for (int key = 0; key < kLanes; ++key) chains[key % 2] += LoadDims<kRagged>(values + key * dim, d) * weights[key];
      Store(sums + d, chains[0] + chains[1]);
    }
  }
};

}  // namespace jaxspec
