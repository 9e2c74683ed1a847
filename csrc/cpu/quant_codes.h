// How each element's codes lie in a vector, and how they become floats.
//
// A vector has the codes of a panel's rows for kInputs inputs, and `bit(slot, input)` is where one
// starts. After `load`, `values(input)` gives their values over a power of two that saves an
// instruction; the input is multiplied by that `factor` instead.
#pragma once

#include "gemm_panels.h"

namespace tandem {

typedef int32_t Ints __attribute__((vector_size(4 * kLanes)));

inline Vec to_floats(Bits integers) { return __builtin_convertvector((Ints)integers, Vec); }

// A vector for each half of a panel.
struct Halves {
  Vec low, high;
};

// Each slot's codes are together in 16 bits.
template <int Width>
struct InterleavedCodes {
  static constexpr int kInputs = 16 / Width;
  static constexpr bool kHasZeros = false;
  static int bit(int slot, int input) { return 16 * interleaved(slot) + Width * input; }
  static constexpr float factor(int) { return 1; }

  Bits words;
  void load(const char* at) { words = words_at(at); }
};

// Masked where they lie, with no shift for each.
template <int Width>
struct IntegerCodes : InterleavedCodes<Width> {
  static constexpr bool kHasZeros = true;
  static constexpr float factor(int input) { return 1.0f / (1 << Width * input); }
  Halves values(int input) const {
    const uint32_t mask = ((1u << Width) - 1) << Width * input;
    return {to_floats(this->words & mask), to_floats(this->words >> 16 & mask)};
  }
};

// Floats of a sign, an exponent and a mantissa, for any processor. No subnormal float32 arises,
// which some processors multiply very slowly.
template <int Exponent, int Mantissa, int Width = 1 + Exponent + Mantissa>
struct FloatCodes : InterleavedCodes<Width> {
  Halves values(int input) const {
    const Bits raised = this->words << (16 - Width * (input + 1));
    return {of_top_bits(raised << 16), of_top_bits(raised)};
  }
  static Vec of_top_bits(Bits codes) {
    constexpr int kBias = (1 << (Exponent - 1)) - 1;
    constexpr float kSmallest = 1.0f / (1 << (kBias + Mantissa - 1));
    const Bits size = codes << 1 >> (33 - Width);
    const Vec normal = (Vec)((size << (23 - Mantissa)) + ((127 - kBias) << 23));
    const Vec value = (Ints)size < 1 << Mantissa ? to_floats(size) * kSmallest : normal;
    return (Vec)((Bits)value | (codes & 0x80000000u));
  }
};

#if defined(__AVX2__) && defined(__FMA__) && defined(__F16C__)
// E4M3 with a zero put before its exponent is a float16 of 2^-8 times its value, even if subnormal.
struct Fp8Codes : InterleavedCodes<8> {
  static int bit(int slot, int input) { return 16 * slot + 8 * input; }
  static constexpr float factor(int) { return 256; }

  Bits float16s[kInputs];
  void load(const char* at) {
    typedef int16_t Shorts __attribute__((vector_size(sizeof(Bits))));
    float16s[0] = (Bits)((Shorts)(words_at(at) << 8) >> 1) & 0xbf80bf80u;
    float16s[1] = (Bits)((Shorts)words_at(at) >> 1) & 0xbf80bf80u;
    asm("" : "+m"(float16s));  // a conversion from memory needs no shuffle, and is twice as fast
  }
  Halves values(int input) const {
#if defined(__AVX512F__)
    const __m256i* halves = reinterpret_cast<const __m256i*>(&float16s[input]);
    return {_mm512_cvtph_ps(halves[0]), _mm512_cvtph_ps(halves[1])};
#else
    const __m128i* halves = reinterpret_cast<const __m128i*>(&float16s[input]);
    return {_mm256_cvtph_ps(halves[0]), _mm256_cvtph_ps(halves[1])};
#endif
  }
};
#else
using Fp8Codes = FloatCodes<4, 3>;
#endif

#if defined(__AVX512F__)
// A vector is a table of all 16 values.
struct Fp4Codes : InterleavedCodes<4> {
  Halves values(int input) const {
    const Vec table = {0, 0.5, 1, 1.5, 2, 3, 4, 6, 0, -0.5, -1, -1.5, -2, -3, -4, -6};
    return {_mm512_permutexvar_ps((__m512i)(words >> 4 * input), table),
            _mm512_permutexvar_ps((__m512i)(words >> (16 + 4 * input)), table)};
  }
};
#elif defined(__AVX2__) && defined(__FMA__)
// Two tables give the low and the high byte of a bfloat16. Bytes interleave within 128 bits.
struct Fp4Codes : InterleavedCodes<4> {
  static int bit(int slot, int input) {
    return interleaved(slot) / 8 * 128 + input % 2 * 64 + interleaved(slot) % 8 * 8 + input / 2 * 4;
  }
  Halves values(int input) const {
    constexpr int64_t kLow = 0xc0804000c0800000, kHigh = 0x404040403f3f3f00;
    constexpr int64_t kNegative = 0xc0c0c0c0bfbfbf80;
    const __m256i codes = (__m256i)(words >> input / 2 * 4 & 0x0f0f0f0fu);
    const __m256i low = _mm256_shuffle_epi8(__m256i{kLow, kLow, kLow, kLow}, codes);
    const __m256i high = _mm256_shuffle_epi8(__m256i{kHigh, kNegative, kHigh, kNegative}, codes);
    const Bits both =
        (Bits)(input % 2 ? _mm256_unpackhi_epi8(low, high) : _mm256_unpacklo_epi8(low, high));
    return {floats_of(both, 0), floats_of(both, 1)};
  }
};
#else
using Fp4Codes = FloatCodes<2, 1>;
#endif

// Calls visit with the codes of an element other than kBf16.
template <class Visit>
void with_codes(Element element, Visit visit) {
  if (element == Element::kInt8) visit(IntegerCodes<8>{});
  if (element == Element::kInt4) visit(IntegerCodes<4>{});
  if (element == Element::kFp8) visit(Fp8Codes{});
  if (element == Element::kFp4) visit(Fp4Codes{});
}

}  // namespace tandem
