// Paged attention in float32. The reference is jaxspec/ops/attention.py.
//
// A page holds a head's values as [kPage, dim], but its keys as [dim, kPage]. Both matmuls then add up full SIMD
// vectors, in an order that does not depend on the other queries. A page of latent attention holds only keys, as
// [kPage, dim], because they are the values too. Its scores are computed with the queries as the SIMD vectors.
#pragma once

#include <algorithm>
#include <cmath>
#include <limits>
#include <vector>

#include "simd.h"
#include "threads.h"

namespace jaxspec {

constexpr int kPage = 16;

inline void WriteEntry(const float* key, const float* value, int64_t dim, int offset, float* keys, float* values) {
  for (int64_t d = 0; d < dim; ++d) {
    const bool finite = std::isfinite(value[d]);
    keys[d * kPage + offset] = finite ? key[d] : std::numeric_limits<float>::quiet_NaN();
    values[offset * dim + d] = finite ? value[d] : 0;
  }
}

// Computes sums [queries, columns] += factors [queries, count] times part of a page [count, columns].
// Each of the three has its own row stride.
struct PageProduct {
  const float* factors;
  const float* page;
  float* sums;
  int64_t factor_stride, page_stride, sum_stride, count;
  int64_t ahead;  // This is the offset to the next page. Pages are scattered, so they need an explicit prefetch.

  static constexpr int kMostQueries = 6;

  template <int kVectors, int kQueries = kMostQueries>
  ALWAYS_INLINE void Add(int64_t first, int64_t end, int64_t column) const {
    for (; first + kQueries <= end; first += kQueries) AddTile<kVectors, kQueries>(first, column);
    if constexpr (kQueries > 1) Add<kVectors, kQueries - 1>(first, end, column);
  }

  template <int kVectors, int kQueries>
  ALWAYS_INLINE void AddTile(int64_t first, int64_t column) const {
    float* const out = sums + first * sum_stride + column;
    Floats tile[kQueries][kVectors];
#pragma GCC unroll 32
    for (int i = 0; i < kQueries * kVectors; ++i) {
      tile[i / kVectors][i % kVectors] = Load(out + i / kVectors * sum_stride + i % kVectors * kLanes);
    }
    for (int64_t k = 0; k < count; ++k) {
#pragma GCC unroll 4
      for (int v = 0; v < kVectors; ++v) {
        const float* from = page + k * page_stride + column + v * kLanes;
        if (v * kLanes % 16 == 0) __builtin_prefetch(from + ahead);
        const Floats vector = Load(from);
#pragma GCC unroll 8
        for (int q = 0; q < kQueries; ++q) tile[q][v] = AddProduct(tile[q][v], vector, factors[(first + q) * factor_stride + k]);
      }
    }
#pragma GCC unroll 32
    for (int i = 0; i < kQueries * kVectors; ++i) {
      Store(out + i / kVectors * sum_stride + i % kVectors * kLanes, tile[i / kVectors][i % kVectors]);
    }
  }

  __attribute__((noinline)) void Run(int64_t queries, int64_t columns) const {
    constexpr int kWide = kRegisters / 8;
    int64_t column = 0;
    for (; column + kWide * kLanes <= columns; column += kWide * kLanes) Add<kWide>(0, queries, column);
    for (; column + kLanes <= columns; column += kLanes) Add<1>(0, queries, column);
    for (int64_t q = 0; column < columns && q < queries; ++q) {  // The remaining columns do not fill a vector.
      Floats sum = Load(sums + q * sum_stride + column, columns - column);
      for (int64_t k = 0; k < count; ++k) {
        sum = AddProduct(sum, Load(page + k * page_stride + column, columns - column), factors[q * factor_stride + k]);
      }
      Store(sums + q * sum_stride + column, sum, columns - column);
    }
  }
};

struct Attention {
  const float* queries;       // [batch, width, heads, dim]
  const float* pages;         // [pages, is_latent ? 1 : 2, kv_heads, kPage * dim]
  const int32_t* page_table;  // [batch, table_width]
  const int32_t *starts, *counts;  // [batch]
  const int32_t* anchors;          // [batch], or null
  const float* sinks;              // [heads], or null
  float* out;                      // [batch, width, heads, value_dim], zeroed
  int64_t batch, width, heads, kv_heads, dim, value_dim, table_width;
  int64_t window;  // 0 means no sliding window.
  float scale;
  bool causal, is_latent;

  // A task is up to kBlock queries that share a KV head, so each page is read once for all of them.
  static constexpr int kBlock = 4 * PageProduct::kMostQueries;

  void Run(Threads& threads) const {
    const int64_t blocks = CeilDiv(width * heads / kv_heads, kBlock);
    threads.For(batch * kv_heads * blocks, [&](int64_t task) {
      Attend(task / blocks / kv_heads, task / blocks % kv_heads, task % blocks * kBlock);
    });
  }

 private:
  struct Query {
    int64_t index;       // This is the query's place in [batch, width, heads].
    int64_t begin, end;  // The query attends to the positions [begin, end).
  };

  // Returns the keys (half 0) or values (half 1) of the page that holds a position.
  const float* Find(int64_t row, int64_t kv_head, int half, int64_t position) const {
    const int64_t page = page_table[row * table_width + position / kPage];
    return pages + ((is_latent ? page : page * 2 + half) * kv_heads + kv_head) * kPage * dim;
  }

  void Attend(int64_t row, int64_t kv_head, int64_t first) const {
    const int64_t group = heads / kv_heads, tokens = std::min<int64_t>(counts[row], width);
    const int64_t count = std::min<int64_t>(kBlock, tokens * group - first);
    if (count <= 0) return;
    const int64_t length = std::min<int64_t>(starts[row] + counts[row], table_width * kPage);
    Query block[kBlock];
    for (int64_t i = 0; i < count; ++i) {
      const int64_t token = (first + i) / group, position = starts[row] + token;
      block[i].index = (row * width + token) * heads + kv_head * group + (first + i) % group;
      block[i].end = causal ? std::min(position + 1, length) : length;
      const int64_t measured_from = anchors ? std::min<int64_t>(position, anchors[row]) : position;
      block[i].begin = window ? std::clamp<int64_t>(measured_from + 1 - window, 0, block[i].end) : 0;
    }
    const int64_t begin = block[0].begin / kPage * kPage, end = block[count - 1].end;
    if (end <= begin) return;
    // A row of scores spans an odd number of pages, so that the rows do not map to the same CPU cache sets.
    const int64_t span = (CeilDiv(end - begin, kPage) | 1) * kPage;
    static thread_local std::vector<float> scratch;
    const int64_t columns = CeilDiv(count, kLanes) * kLanes;
    scratch.assign(count * (span + value_dim) + (is_latent ? columns : count) * dim + kPage, 0.0f);
    float* const weights = scratch.data() + -reinterpret_cast<uintptr_t>(scratch.data()) % 64 / sizeof(float);
    float* const sums = weights + count * span;   // [count, value_dim]
    float* const own = sums + count * value_dim;  // [count, dim], or for latent attention [dim, columns]
    for (int64_t i = 0; i < count; ++i) {
      const float* query = queries + block[i].index * dim;
      if (!is_latent) std::copy_n(query, dim, own + i * dim);
      else for (int64_t d = 0; d < dim; ++d) own[d * columns + i] = query[d];
    }

    for (int64_t at = begin; at < end; at += kPage) {
      const float* keys = Find(row, kv_head, 0, at);
      const float* next = at + kPage < end ? Find(row, kv_head, 0, at + kPage) : Find(row, kv_head, 1, begin);
      if (is_latent) ScoreLatents(keys, own, count, columns, weights + at - begin, span);
      else PageProduct{own, keys, weights + at - begin, dim, kPage, span, dim, next - keys}.Run(count, kPage);
    }
    float totals[kBlock];
    for (int64_t i = 0; i < count; ++i) {
      const float* sink = sinks ? sinks + block[i].index % heads : nullptr;
      totals[i] = Exponentiate(weights + i * span, span, block[i].begin - begin, block[i].end - begin, sink);
    }
    for (int64_t at = begin; at < end; at += kPage) {
      const float* values = Find(row, kv_head, 1, at);
      const float* next = at + kPage < end ? Find(row, kv_head, 1, at + kPage) : values;
      // Values past the sequence's end are skipped. They may be NaN, which a weight of 0 would not cancel.
      const int64_t stored = std::min<int64_t>(kPage, end - at);
      PageProduct{weights + at - begin, values, sums, span, dim, value_dim, stored, next - values}.Run(count, value_dim);
    }
    for (int64_t i = 0; i < count; ++i) {
      for (int64_t d = 0; d < value_dim; ++d) out[block[i].index * value_dim + d] = sums[i * value_dim + d] / totals[i];
    }
  }

  // Writes scores [count, kPage], whose rows are `span` apart, for keys [kPage, dim] and queries [dim, columns].
  void ScoreLatents(const float* keys, const float* own, int64_t count, int64_t columns, float* scores, int64_t span) const {
    float transposed[kPage * (kBlock + kLanes)] = {};
    PageProduct{keys, own, transposed, dim, columns, columns, dim, 0}.Run(kPage, columns);
    for (int64_t i = 0; i < count * kPage; ++i) scores[i / kPage * span + i % kPage] = transposed[i % kPage * columns + i / kPage];
  }

  // Turns scores [span] into unnormalised softmax weights, zero outside [begin, end), and returns their sum, which
  // includes the sink's weight.
  float Exponentiate(float* scores, int64_t span, int64_t begin, int64_t end, const float* sink) const {
    constexpr float kHidden = -std::numeric_limits<float>::infinity();
    std::fill(scores, scores + begin, kHidden);
    std::fill(scores + end, scores + span, kHidden);
    Floats tops = Load(scores), totals = {};
    for (int64_t at = kLanes; at < span; at += kLanes) tops = Load(scores + at) > tops ? Load(scores + at) : tops;
    float top = kHidden;
    for (int lane = 0; lane < kLanes; ++lane) top = tops[lane] > top ? tops[lane] : top;
    for (int64_t at = 0; at < span; at += kLanes) {
      const Floats weights = Exp((Load(scores + at) - top) * scale);
      Store(scores + at, weights);
      totals += weights;
    }
    return SumLanes(totals) + (sink ? std::exp(*sink - top * scale) : 0);
  }
};

}  // namespace jaxspec
