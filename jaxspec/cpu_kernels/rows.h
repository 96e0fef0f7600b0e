// RMSNorm, gated activations and RoPE, a row at a time. The reference is jaxspec/ops/rows.py.
//
// In XLA, the order of sums and the use of fused multiply-adds depend on an array's shape, so rounding changes with the
// batch. Here a row's result depends on that row alone.
#pragma once

#include <algorithm>
#include <cmath>

#include "simd.h"
#include "threads.h"

namespace jaxspec {

// Calls body(row) for each row. `work` is roughly how many floats a row touches, and a small job stays on one thread.
template <typename Body>
void ForRows(Threads& threads, int64_t rows, int64_t work, Body body) {
  const int64_t tasks = std::min({rows, rows * work / 16384 + 1, int64_t{4} * threads.count()});
  threads.For(tasks, [&](int64_t task) {
    for (int64_t row = task * rows / tasks; row < (task + 1) * rows / tasks; ++row) body(row);
  });
}

inline void Normalise(const float* x, const float* gain, int64_t size, float epsilon, float* out) {
  Floats squares = {};
  for (int64_t i = 0; i < size; i += kLanes) squares += Load(x + i, size - i) * Load(x + i, size - i);
  const float factor = 1 / std::sqrt(SumLanes(squares) / size + epsilon);
  for (int64_t i = 0; i < size; i += kLanes) {
    const Floats normalised = Load(x + i, size - i) * factor;
    Store(out + i, gain ? normalised * Load(gain + i, size - i) : normalised, size - i);
  }
}

// Both SiLU and GELU's tanh form are the gate times a sigmoid.
inline void Gate(const float* gate_up, int64_t size, bool gelu, float* out) {
  for (int64_t i = 0; i < size; i += kLanes) {
    const Floats gate = Load(gate_up + i, size - i), z = gelu ? gate * (1.5957691f + 0.07135482f * gate * gate) : gate;
    const Floats decay = Exp(z < 0.0f ? z : -z), sigmoid = (z < 0.0f ? decay : Floats{} + 1.0f) / (1.0f + decay);
    Store(out + i, gate * sigmoid * Load(gate_up + size + i, size - i), size - i);
  }
}

inline void Rotate(const float* x, const float* cos, const float* sin, int64_t pairs, int64_t dim, float* out) {
  for (int64_t i = 0; i < pairs; i += kLanes) {
    const int64_t left = pairs - i;
    const Floats first = Load(x + i, left), second = Load(x + pairs + i, left);
    Store(out + i, first * Load(cos + i, left) - second * Load(sin + i, left), left);
    Store(out + pairs + i, second * Load(cos + i, left) + first * Load(sin + i, left), left);
  }
  std::copy(x + 2 * pairs, x + dim, out + 2 * pairs);
}

}  // namespace jaxspec
