// Float vectors of the widest kind that the build targets.
//
// The build forbids contraction and reordering, so each result depends only on the operations as
// written here, and not on where in a batch or a loop it was computed.
#pragma once

#include <cstring>
#include <initializer_list>

#include "../kernels.h"

#if defined(__AVX2__) && defined(__FMA__)
#include <immintrin.h>
#endif

namespace tandem {

#if defined(__AVX512F__)
constexpr int kLanes = 16;
#elif defined(__AVX2__) && defined(__FMA__)
constexpr int kLanes = 8;
#else
constexpr int kLanes = 4;
#endif

constexpr int kRegisters = kLanes == 16 ? 32 : 16;

typedef float Vec __attribute__((vector_size(4 * kLanes)));
typedef uint32_t Bits __attribute__((vector_size(4 * kLanes)));

inline Vec multiply_add(Vec a, Vec b, Vec c) {
#if defined(__AVX512F__)
  return _mm512_fmadd_ps(a, b, c);
#elif defined(__AVX2__) && defined(__FMA__)
  return _mm256_fmadd_ps(a, b, c);
#else
  return a * b + c;
#endif
}

inline Vec splat(float x) { return x - Vec{}; }

// A whole vector is no memcpy, which GCC does in halves through the stack.
typedef float UnalignedVec __attribute__((vector_size(4 * kLanes), aligned(4)));

// Lanes from `count` on are zero.
inline Vec load(const float* from, int count = kLanes) {
  if (count >= kLanes) return *reinterpret_cast<const UnalignedVec*>(from);
  Vec v{};
  std::memcpy(&v, from, 4u * count);
  return v;
}

inline void store(float* to, Vec v, int count = kLanes) {
  if (count >= kLanes) {
    *reinterpret_cast<UnalignedVec*>(to) = v;
  } else {
    const Vec copy = v;
    std::memcpy(to, &copy, 4u * count);
  }
}

// For a vector with several uses, each of which the compiler would have load it again.
inline Vec load_once(const float* from) {
  Vec v = load(from);
#if defined(__AVX2__) && defined(__FMA__)
  asm("" : "+v"(v));
#endif
  return v;
}

typedef float Quad __attribute__((vector_size(16)));

inline Quad sum_quads(Vec v) {
  Quad sum{v[0], v[1], v[2], v[3]};
#pragma GCC unroll 3
  for (int i = 4; i < kLanes; i += 4) sum += Quad{v[i], v[i + 1], v[i + 2], v[i + 3]};
  return sum;
}

inline float sum_lanes(Vec v) {
  const Quad quad = sum_quads(v);
  return (quad[0] + quad[2]) + (quad[1] + quad[3]);
}

inline float dot(const float* a, const float* b, int size) {
  Vec sum{};
  int i = 0;
  for (; i + kLanes <= size; i += kLanes) sum = multiply_add(load(a + i), load(b + i), sum);
  if (i < size) sum = multiply_add(load(a + i, size - i), load(b + i, size - i), sum);
  return sum_lanes(sum);
}

// e^x = 2^n * e^r with |r| <= ln(2) / 2, to about 2e-7. The result must be a normal float.
inline Vec bounded_exponential(Vec x) {
  const Vec rounder = splat(0x1.8p23f);  // adding it leaves the nearest integer in the low bits
  const Vec shifted = multiply_add(x, splat(1.44269504f), rounder);
  const Vec n = shifted - rounder;
  Vec r = multiply_add(n, splat(-0.693359375f), x);  // ln 2 in two parts, the first exact
  r = multiply_add(n, splat(2.12194440e-4f), r);
  Vec series = splat(1.0f / 720);
  for (const float term : {1.0f / 120, 1.0f / 24, 1.0f / 6, 0.5f, 1.0f, 1.0f}) {
    series = multiply_add(series, r, splat(term));
  }
  return series * (Vec)(((Bits)shifted + 127) << 23);
}

inline Vec exponential(Vec x) {
  return bounded_exponential(x < splat(-87) ? splat(-87) : x > splat(88) ? splat(88) : x);
}

inline Vec swiglu_of(Vec gate, Vec up) { return gate / (1 + exponential(-gate)) * up; }

inline Vec gated(const GatedActivation& a, Vec gate, Vec up) {
  if (a.is_swiglu()) return swiglu_of(gate, up);
  const Vec limit = splat(a.limit);
  gate = gate > limit ? limit : gate;  // a NaN stays one
  up = up > limit ? limit : up < -limit ? -limit : up;
  return gate / (1 + exponential(-(a.cubic * gate * gate + a.slope) * gate)) * (up + a.shift);
}

}  // namespace tandem
