// SIMD helpers, written with GCC's vector extensions. The vector width follows the instruction set of the build.
#pragma once

#include <cstdint>
#include <cstring>
#include <utility>

#ifdef __AVX2__
#include <immintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

#define ALWAYS_INLINE inline __attribute__((always_inline))

namespace jaxspec {

#if defined(__AVX512F__)
constexpr int kLanes = 16, kRegisters = 32;
#elif defined(__AVX2__)
constexpr int kLanes = 8, kRegisters = 16;
#elif defined(__aarch64__)
constexpr int kLanes = 4, kRegisters = 32;
#else
constexpr int kLanes = 4, kRegisters = 16;
#endif

typedef float Floats __attribute__((vector_size(4 * kLanes)));
typedef int32_t Ints __attribute__((vector_size(4 * kLanes)));
typedef uint32_t Words __attribute__((vector_size(4 * kLanes)));
typedef uint16_t HalfWords __attribute__((vector_size(2 * kLanes)));
typedef int8_t Bytes __attribute__((vector_size(kLanes)));

constexpr float kRounder = 12582912.0f;  // Adding 1.5 * 2^23 leaves the nearest integer in a float's low bits.

constexpr int64_t CeilDiv(int64_t a, int64_t b) { return (a + b - 1) / b; }

template <typename Vector = Floats>
ALWAYS_INLINE Vector Load(const void* from) {
  Vector vector;
  std::memcpy(&vector, from, sizeof vector);
  return vector;
}

ALWAYS_INLINE void Store(float* to, Floats vector) { std::memcpy(to, &vector, sizeof vector); }

// These overloads take the number of floats left in a row, which may not fill a vector. Missing lanes read as zeros.
ALWAYS_INLINE Floats Load(const float* from, int64_t left) {
  if (left >= kLanes) return Load(from);
  Floats part = {};
  std::memcpy(&part, from, left * sizeof(float));
  return part;
}

ALWAYS_INLINE void Store(float* to, Floats vector, int64_t left) {
  if (left >= kLanes) return Store(to, vector);
  std::memcpy(to, &vector, left * sizeof(float));
}

// Returns sum + a * b. The FMA is explicit, or the compiler would fuse it in only some tiles and they would round
// differently.
ALWAYS_INLINE Floats AddProduct(Floats sum, Floats a, float b) {
#if defined(__AVX512F__)
  return _mm512_fmadd_ps(a, _mm512_set1_ps(b), sum);
#elif defined(__AVX2__)
  return _mm256_fmadd_ps(a, _mm256_set1_ps(b), sum);
#elif defined(__aarch64__)
  return (Floats)vfmaq_n_f32((float32x4_t)sum, (float32x4_t)a, b);
#else
  return sum + a * b;
#endif
}

ALWAYS_INLINE Floats AddProduct(Floats sum, Floats a, Floats b) {
#if defined(__AVX512F__)
  return _mm512_fmadd_ps(a, b, sum);
#elif defined(__AVX2__)
  return _mm256_fmadd_ps(a, b, sum);
#elif defined(__aarch64__)
  return (Floats)vfmaq_f32((float32x4_t)sum, (float32x4_t)a, (float32x4_t)b);
#else
  return sum + a * b;
#endif
}

ALWAYS_INLINE float SumLanes(Floats vector) {
  float sum = 0;
  for (int lane = 0; lane < kLanes; ++lane) sum += vector[lane];
  return sum;
}

template <size_t... kLane>
constexpr Ints Count(std::index_sequence<kLane...>) { return Ints{kLane...}; }
constexpr Ints kLaneIndices = Count(std::make_index_sequence<kLanes>());

// Returns whether a comparison held in every lane.
ALWAYS_INLINE bool All(Ints mask) {
#if defined(__AVX512F__)
  return _mm512_test_epi32_mask((__m512i)mask, (__m512i)mask) == 0xffff;
#elif defined(__AVX2__)
  return _mm256_movemask_ps((__m256)mask) == 0xff;
#else
  return mask[0] & mask[1] & mask[2] & mask[3];
#endif
}

// Picks lanes by index from the concatenation of `a` and `b`.
template <size_t... kIndex>
ALWAYS_INLINE Floats Shuffle(Floats a, Floats b) {
#ifdef __clang__
  return __builtin_shufflevector(a, b, kIndex...);
#else
  return __builtin_shuffle(a, b, Ints{kIndex...});
#endif
}

// Returns exp(x) for x <= 0 within 2 ulp, as 2^n times a Taylor polynomial of the remainder. NaN stays NaN.
ALWAYS_INLINE Floats Exp(Floats x) {
  constexpr float kLog2E = 1.44269504f, kLn2High = 0.693359375f, kLn2Low = -2.12194440e-4f;
  const Floats rounded = x * kLog2E + kRounder, n = rounded - kRounder;
  const Floats r = x - n * kLn2High - n * kLn2Low;
  Floats sum = r * (1.0f / 5040) + 1.0f / 720;
  for (float coefficient : {1.0f / 120, 1.0f / 24, 1.0f / 6, 0.5f, 1.0f, 1.0f}) sum = sum * r + coefficient;
  const Floats power = (Floats)(((Words)rounded + 127) << 23);
  return x < -87.0f ? Floats{} : sum * power;
}

// Returns tanh(x) within 2e-7. NaN stays NaN.
ALWAYS_INLINE Floats Tanh(Floats x) {
  const Floats decay = Exp(x < 0.0f ? 2.0f * x : -2.0f * x), size = (1.0f - decay) / (1.0f + decay);
  return x < 0.0f ? -size : size;
}

// In each weight type below, Widen converts 2 * kLanes weights to two float32 vectors, and Lane(i) is the index of
// weight i in that pair of vectors.
struct Float32 {
  float bits;
  static constexpr int Lane(int i) { return i; }
  static ALWAYS_INLINE void Widen(const Float32* from, Floats* to) {
    to[0] = Load(from);
    to[1] = Load(from + kLanes);
  }
};

struct BFloat16 {
  uint16_t bits;
  static constexpr int Lane(int i) { return i % 2 * kLanes + i / 2; }
  static ALWAYS_INLINE void Widen(const BFloat16* from, Floats* to) {
    const Words pairs = Load<Words>(from);
    to[0] = (Floats)(pairs << 16);
    to[1] = (Floats)(pairs & 0xffff0000u);
  }
};

struct Float16 {
  uint16_t bits;
  static constexpr int Lane(int i) { return i; }
  static ALWAYS_INLINE void Widen(const Float16* from, Floats* to) {
    for (int half = 0; half < 2; ++half, from += kLanes) {
#if defined(__AVX512F__)
      to[half] = _mm512_maskz_cvtph_ps(0xffff, Load<__m256i>(from));
#elif defined(__AVX2__)
      to[half] = _mm256_cvtph_ps(Load<__m128i>(from));
#elif defined(__aarch64__)
      to[half] = (Floats)vcvt_f32_f16(Load<float16x4_t>(from));
#else
      const Ints bits = __builtin_convertvector(Load<HalfWords>(from), Ints), size = bits & 0x7fff;
      const Ints normal = (size << 13) + (112 << 23), special = (size << 13) | 0x7f800000;
      const Ints subnormal = (Ints)(__builtin_convertvector(size, Floats) * 0x1p-24f);
      const Ints magnitude = size < 0x400 ? subnormal : size < 0x7c00 ? normal : special;
      to[half] = (Floats)((Words)magnitude | ((Words)bits & 0x8000u) << 16);
#endif
    }
  }
};

struct Int8 {
  int8_t bits;
  static constexpr int Lane(int i) { return i; }
  static ALWAYS_INLINE void Widen(const Int8* from, Floats* to) {
    for (int half = 0; half < 2; ++half, from += kLanes) {
#if defined(__AVX512F__)
      const Ints values = (Ints)_mm512_maskz_cvtepi8_epi32(0xffff, Load<__m128i>(from));
#elif defined(__AVX2__)
      const Ints values = (Ints)_mm256_cvtepi8_epi32(_mm_loadl_epi64(reinterpret_cast<const __m128i*>(from)));
#elif defined(__aarch64__)
      const int16x8_t both = vmovl_s8(Load<int8x8_t>(from - half * kLanes));
      const Ints values = (Ints)(half ? vmovl_high_s16(both) : vmovl_s16(vget_low_s16(both)));
#else
      const Ints values = __builtin_convertvector(Load<Bytes>(from), Ints);
#endif
      to[half] = __builtin_convertvector(values, Floats);
    }
  }
};

}  // namespace jaxspec
