// Dot products of unsigned 4- or 8-bit codes with int8 activations. They are exact, so every build gets the same sums.
//
// A lane of `codes` holds four codes of one output, a byte each, and `x` holds the four activations that all lanes share.
// Dot<kBits> adds such products to Start(), and Finish() then returns the sum of (code - kOffset) * activation.
#pragma once

#include "simd.h"

namespace jaxspec {

// Twice an FP4 number is an integer from -12 to 12. With this zero point added, it serves as an unsigned code.
constexpr int kFp4Zero = 12;

// Turns an FP4 code in each byte into such an integer code.
ALWAYS_INLINE Words Fp4AsIntegers(Words codes) {
#if defined(__AVX2__) || defined(__aarch64__)
  static constexpr uint8_t kTable[16] = {12, 13, 14, 15, 16, 18, 20, 24, 12, 11, 10, 9, 8, 6, 4, 0};
#endif
#if defined(__AVX512F__)
  return (Words)_mm512_shuffle_epi8(_mm512_broadcast_i32x4(Load<__m128i>(kTable)), (__m512i)codes);
#elif defined(__AVX2__)
  return (Words)_mm256_shuffle_epi8(_mm256_broadcastsi128_si256(Load<__m128i>(kTable)), (__m256i)codes);
#elif defined(__aarch64__)
  return (Words)vqtbl1q_u8(vld1q_u8(kTable), (uint8x16_t)codes);
#else
  typedef int8_t Codes __attribute__((vector_size(4 * kLanes)));
  const Codes low = (Codes)codes & 7, negative = (Codes)codes > 7;  // A comparison gives -1 where it holds.
  const Codes doubled = low + ((low - 4) & (low > 4)) + ((low == 7) & 2);
  return (Words)((doubled ^ negative) - negative + kFp4Zero);
#endif
}

#if defined(__AVX512VNNI__) || defined(__ARM_FEATURE_DOTPROD)

constexpr int kDotRows = 12;  // The sums of this many rows fit in registers.

template <int kBits>
struct Dot {
  using Sums = Ints;
  static ALWAYS_INLINE Ints Start(uint32_t) { return Ints{}; }
  static ALWAYS_INLINE Ints Finish(Ints sum) { return sum; }
#ifdef __AVX512VNNI__
  static constexpr int kOffset = 0;
  static ALWAYS_INLINE Ints Add(Ints sum, Words codes, uint32_t x) {
    return (Ints)_mm512_dpbusd_epi32((__m512i)sum, (__m512i)codes, _mm512_set1_epi32(x));
  }
#else
  static constexpr int kOffset = kBits == 8 ? 128 : 0;  // NEON multiplies signed bytes.
  static ALWAYS_INLINE Ints Add(Ints sum, Words codes, uint32_t x) {
    return (Ints)vdotq_s32((int32x4_t)sum, (int8x16_t)(codes ^ kOffset * 0x01010101u), (int8x16_t)vdupq_n_u32(x));
  }
#endif
};

#else

constexpr int kDotRows = kRegisters == 32 ? 10 : 6;

typedef int16_t Shorts __attribute__((vector_size(4 * kLanes)));
typedef uint16_t WrappingShorts __attribute__((vector_size(4 * kLanes)));

// Returns the sums of neighbouring products. The codes must be below 128.
ALWAYS_INLINE WrappingShorts MultiplyPairs(Words codes, uint32_t x) {
#if defined(__AVX512F__)
  return (WrappingShorts)_mm512_maddubs_epi16((__m512i)codes, _mm512_set1_epi32(x));
#elif defined(__AVX2__)
  return (WrappingShorts)_mm256_maddubs_epi16((__m256i)codes, _mm256_set1_epi32(x));
#else
  const Shorts pairs = (Shorts)(Words{} + x), even = (Shorts)((WrappingShorts)pairs << 8) >> 8;
  return (WrappingShorts)(((Shorts)codes & 0xff) * even + ((Shorts)codes >> 8) * (pairs >> 8));
#endif
}

// Returns `factor` times the sum of the two int16 in each lane.
ALWAYS_INLINE Ints WidenPairs(WrappingShorts pairs, int16_t factor) {
#if defined(__AVX512F__)
  return (Ints)_mm512_madd_epi16((__m512i)pairs, _mm512_set1_epi16(factor));
#elif defined(__AVX2__)
  return (Ints)_mm256_madd_epi16((__m256i)pairs, _mm256_set1_epi16(factor));
#else
  return (((Ints)((Words)pairs << 16) >> 16) + ((Ints)pairs >> 16)) * factor;
#endif
}

// Keeps a sum's additions in order. GCC would otherwise gather the products first, and spill them.
template <typename Sums>
ALWAYS_INLINE Sums InOrder(Sums sums) {
#ifdef __x86_64__
  asm volatile("" : "+v"(sums));
#endif
  return sums;
}

template <int kBits>
struct Dot;

// The sums of a whole group stay in int16. They may wrap on the way, but with the codes centred by the start value,
// each ends within 32 * 8 * 127. FP4's codes reach twice as far from the centre, but its groups are half as large.
template <>
struct Dot<4> {
  using Sums = WrappingShorts;
  static constexpr int kOffset = 8;
  static ALWAYS_INLINE Sums Start(uint32_t centring) { return (Sums)(Words{} + centring); }
  static ALWAYS_INLINE Ints Finish(Sums sum) { return WidenPairs(sum, 1); }
  static ALWAYS_INLINE Sums Add(Sums sum, Words codes, uint32_t x) { return InOrder(sum + MultiplyPairs(codes, x)); }
};

// A pair of products with unsigned 8-bit codes would overflow int16.
template <>
struct Dot<8> {
  using Sums = Ints;
  static ALWAYS_INLINE Ints Start(uint32_t) { return Ints{}; }
  static ALWAYS_INLINE Ints Finish(Ints sum) { return sum; }
#if defined(__AVX2__) && !defined(__AVX512F__)
  // The codes are centred, and their signs move to the activations. Only AVX2 has an instruction for that.
  static constexpr int kOffset = 128;
  static ALWAYS_INLINE Ints Add(Ints sum, Words codes, uint32_t x) {
    const __m256i centred = (__m256i)(codes ^ 0x80808080u);
    const __m256i pairs = _mm256_maddubs_epi16(_mm256_abs_epi8(centred), _mm256_sign_epi8(_mm256_set1_epi32(x), centred));
    return InOrder(sum + WidenPairs((WrappingShorts)pairs, 1));
  }
#else
  // Each nibble of the codes is multiplied by itself.
  static constexpr int kOffset = 0;
  static ALWAYS_INLINE Ints Add(Ints sum, Words codes, uint32_t x) {
    return sum + WidenPairs(MultiplyPairs(codes & 0x0f0f0f0fu, x), 1) +
           WidenPairs(MultiplyPairs(codes >> 4 & 0x0f0f0f0fu, x), 16);
  }
#endif
};

#endif

}  // namespace jaxspec
