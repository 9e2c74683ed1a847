// Attention over a cache of int8 or FP8 codes. attention.cu takes the codes straight from shared
// memory, with QuantizedWarpAttention. The other kernels first dequantize them to a tile of
// bfloat16.
#pragma once

#include "attention_tiles.cuh"

namespace tandem {

// Where one thread's keys of a tile lie in the cache. Eight neighbours among `Threads` share a key.
// Positions from `end` on repeat the last, because the cache may hold anything there.
template <int Keys, int Threads>
struct KeyLocations {
  static constexpr int kStride = Threads / 8, kCount = Keys / kStride;
  static_assert(kStride % 8 == 0, "all of a thread's vecs are swizzled alike");
  int blocks[kCount], slots[kCount];

  __device__ KeyLocations(const KVCache& cache, const RowTile& tile, int first, int end) {
    const int own = first + threadIdx.x % Threads / 8, shift = __ffs(cache.block_size) - 1;
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      const int position = min(own + i * kStride, end - 1);
      blocks[i] = tile.blocks[position >> shift];
      slots[i] = position & (cache.block_size - 1);
    }
  }

  // This thread's vec of its key `i`, in one of the tile's subtiles.
  __device__ static int index(int i, int subtile) {
    return tile_index<Keys>(threadIdx.x % Threads / 8, threadIdx.x % 8) +
           (subtile * Keys + i * kStride) * 8;
  }
};

// Conversion instructions are slow. So each code, plus 128, is put into the mantissa of the float
// 2^15 where one step is worth 1, and one multiply-add removes both offsets and scales it.
__device__ inline uint4 dequantize_int8(uint2 codes, float scale) {
  const float offset = -(32768 + 128) * scale;
  const auto value = [&](int i) {
    const uint32_t word = (i < 4 ? codes.x : codes.y) ^ 0x80808080;
    return fmaf(__uint_as_float(__byte_perm(word, 0x47000000, 0x7404 | i % 4 << 4)), scale, offset);
  };
  return {pack_bf16x2(value(0), value(1)), pack_bf16x2(value(2), value(3)),
          pack_bf16x2(value(4), value(5)), pack_bf16x2(value(6), value(7))};
}

__device__ inline uint32_t multiply_pair(uint32_t pair, float factor) {
  const __nv_bfloat162 product =
      __hmul2(reinterpret_cast<const __nv_bfloat162&>(pair), __float2bfloat162_rn(factor));
  return reinterpret_cast<const uint32_t&>(product);
}

// Bytes `low` and `high` among the eight of two words, as two bfloat16 that are 2^120 times too
// small. Each code gets its sign extended to 16 bits, and then moves under bfloat16's exponent.
__device__ inline uint32_t fp8_to_small_bf16(uint32_t first, uint32_t second, int low, int high) {
  uint32_t extended;
  asm("prmt.b32 %0, %1, %2, %3;"
      : "=r"(extended)
      : "r"(first), "r"(second), "r"(0x8080 | low * 0x11 | high * 0x1100));
  return extended << 4 & 0x87f087f0;
}

// bfloat16 holds the scale exactly (see KVRounding), so only the last product is rounded.
__device__ inline uint4 dequantize_fp8(uint2 codes, float scale) {
  const auto pair = [&](int i) {
    const uint32_t small = fp8_to_small_bf16(codes.x, codes.y, i, i + 1);
    return multiply_pair(multiply_pair(small, 0x1p120f), scale);
  };
  return {pair(0), pair(2), pair(4), pair(6)};
}

// One thread's part of a tile. Other work between `fetch` and `store` hides the wait for memory.
template <int Dim, int Keys, int Threads>
struct QuantizedCopy {
  using Locations = KeyLocations<Keys, Threads>;
  uint2 codes[Locations::kCount][Dim / 64];
  float scales[Locations::kCount];

  __device__ void fetch(const KVCache& cache, const Locations& locations, int slab) {
#pragma unroll
    for (int i = 0; i < Locations::kCount; ++i) {
      const int8_t* start = cache.vector<int8_t>(locations.blocks[i], slab, 0);
      const auto* own = reinterpret_cast<const uint2*>(start + locations.slots[i] * Dim);
#pragma unroll
      for (int subtile = 0; subtile < Dim / 64; ++subtile) {
        codes[i][subtile] = own[subtile * 8 + threadIdx.x % 8];
      }
      scales[i] = *cache.scale(locations.blocks[i], slab, locations.slots[i]);
    }
  }

  __device__ void store(const KVCache& cache, Bf16x8* tile) const {
    if (cache.element == KVElement::kFp8) return store_with<dequantize_fp8>(tile);
    store_with<dequantize_int8>(tile);
  }

  template <uint4 (*Dequantize)(uint2, float)>
  __device__ void store_with(Bf16x8* tile) const {
#pragma unroll
    for (int i = 0; i < Locations::kCount; ++i) {
#pragma unroll
      for (int subtile = 0; subtile < Dim / 64; ++subtile) {
        reinterpret_cast<uint4*>(tile)[Locations::index(i, subtile)] =
            Dequantize(codes[i][subtile], scales[i]);
      }
    }
  }
};

// A key or a value in shared memory. The scale's 16 bytes also move each to other memory banks.
template <int Dim>
struct alignas(16) QuantizedVector {
  uint32_t words[Dim / 4];
  float scale;

  // The `part`th run of `Words`.
  template <int Words>
  __device__ auto run(int part) const {
    struct alignas(Words % 2 ? 4 : Words % 4 ? 8 : 16) Run {
      uint32_t at[Words];
    };
    return reinterpret_cast<const Run*>(words)[part];
  }
};

// One warp's part in copying tiles of `TileKeys` keys and their values: `Keys` of each tile. A lane
// locates one key, copies its scale or its value's, and tells the others where the codes are.
// Positions outside `span` repeat the nearest in it.
template <int Dim, int TileKeys, int Keys>
struct VectorCopy {
  static constexpr int kParts = Dim / 16;
  static constexpr int kLanes = Dim == 96 ? 8 : kParts, kStride = 32 / kLanes;  // that share a key
  static_assert(Keys <= 16 && Keys % kStride == 0);
  const KVCache& cache;
  const int* blocks;
  const char* keys;  // the head's slab in block 0
  KeySpan span;
  int position;
  int block;  // read a tile ahead, so that no copy waits for the block table

  __device__ VectorCopy(const KVCache& cache, const RowTile& rows, int first, KeySpan span)
      : cache(cache),
        blocks(rows.blocks),
        keys(cache.vector<char>(0, rows.kv_head, 0)),
        span(span) {
    locate(first + threadIdx.x / 32 * Keys + threadIdx.x % Keys);
  }

  __device__ void locate(int wanted) {
    position = wanted;
    block = blocks[span.nearest(position) >> (__ffs(cache.block_size) - 1)];
  }

  __device__ void start_next(QuantizedVector<Dim> (&stage)[2][TileKeys]) {
    const unsigned lane = threadIdx.x % 32, first = threadIdx.x / 32 * Keys, part = lane % kLanes;
    const unsigned slot = span.nearest(position) & (cache.block_size - 1), is_value = lane / Keys;
    const unsigned to_values = cache.heads * cache.slab_bytes;
    const char* slab = keys + uint64_t{unsigned(block)} * (2 * to_values);
    if (is_value < 2) {
      const char* scale = slab + (is_value * to_values + cache.block_size * Dim + 4 * slot);
      copy_async(&stage[is_value][first + lane % Keys].scale,
                 reinterpret_cast<const float*>(scale));
    }
    const auto own = reinterpret_cast<uint64_t>(slab + slot * Dim);
#pragma unroll
    for (int i = 0; i < Keys / kStride; ++i) {
      const int key = i * kStride + lane / kLanes;
      const uint64_t codes = __shfl_sync(kFullWarp, own, key) + 16 * part;
      if (kParts < kLanes && part >= kParts) continue;
#pragma unroll
      for (int plane = 0; plane < 2; ++plane) {
        copy_async(reinterpret_cast<Bf16x8*>(stage[plane][first + key].words) + part,
                   reinterpret_cast<const Bf16*>(codes + plane * to_values), true);
      }
    }
    locate(position + TileKeys);  // last, or the compiler waits for the load to move its result
  }
};

// Bytes 0 and 2 as two bfloat16. Under the exponent of 128, a byte's low bits add themselves, and
// its sign bit makes 256.
__device__ inline uint32_t even_bytes_to_bf16(uint32_t word) {
  const auto biased = [&](uint32_t mask) {
    uint32_t bits;
    asm("lop3.b32 %0, %1, %2, 0x43004300, 0xea;" : "=r"(bits) : "r"(word), "r"(mask));  // a & b | c
    return reinterpret_cast<const __nv_bfloat162&>(bits);
  };
  const __nv_bfloat162 pair = __hsub2(biased(0x007f007f), biased(0x00800080));
  return reinterpret_cast<const uint32_t&>(pair);
}

// The scales multiply the scores and the weights, which are far fewer than the codes. Within each
// run of `Columns`, a head's columns are shuffled, so that each lane's lie side by side in memory.
//
// FP8 codes enter the products 2^120 times too small. The other operand makes up for half of that
// and the sum for the rest, which leaves both room for anything from 2^-60 to 2^60.
template <int Dim, int Columns, KVElement Element>
struct QuantizedWarpAttention : WarpAttention<Dim, Columns> {
  static constexpr int kSteps = Columns / 16;  // of mma, along such a run
  static constexpr bool kFp8 = Element == KVElement::kFp8;
  static constexpr float kFactor = kFp8 ? 0x1p60f : 1;

  // Bytes `byte` and `byte + 2` of a key's word, for mma.
  __device__ static uint32_t key_pair(uint32_t word, int byte) {
    return kFp8 ? fp8_to_small_bf16(word, 0, byte, byte + 2) : even_bytes_to_bf16(word >> 8 * byte);
  }

  // The same byte of two values' words.
  __device__ static uint32_t value_pair(uint32_t first, uint32_t second, int byte) {
    if constexpr (kFp8) return fp8_to_small_bf16(first, second, byte, byte + 4);
    return key_pair(__byte_perm(first, second, byte < 2 ? 0x5410 : 0x7632), byte % 2);
  }

  __device__ void set_query(int half, const Bf16* q) {
    const uint2* fours = reinterpret_cast<const uint2*>(q + threadIdx.x % 4 * Columns / 4);
#pragma unroll
    for (int d = 0; d < Dim / 16; ++d) {
      uint2 four = fours[d / kSteps * Columns / 4 + d % kSteps];
      if constexpr (kFp8) four = {multiply_pair(four.x, kFactor), multiply_pair(four.y, kFactor)};
      this->query[d][half] = __byte_perm(four.x, four.y, 0x5410);
      this->query[d][half + 2] = __byte_perm(four.x, four.y, 0x7632);
    }
  }

  template <int, int Vecs>
  __device__ void score(float (&scores)[Vecs][4], const QuantizedVector<Dim>* keys) const {
#pragma unroll
    for (int k = 0; k < Vecs; ++k) {
      const QuantizedVector<Dim>& key = keys[8 * k + threadIdx.x % 32 / 4];
#pragma unroll
      for (int run = 0; run < Dim / Columns; ++run) {
        const auto own = key.template run<kSteps>(4 * run + threadIdx.x % 4);
#pragma unroll
        for (int d = 0; d < kSteps; ++d) {
          mma(scores[k], this->query[run * kSteps + d], key_pair(own.at[d], 0),
              key_pair(own.at[d], 1));
        }
      }
    }
    apply_scales(scores, keys, 1);
  }

  // The warp's columns are those from `column` on.
  template <int, int Vecs>
  __device__ void add_values(float (&scores)[Vecs][4], const QuantizedVector<Dim>* values,
                             int first, ScoreScale scale, int column) {
    float correction[2];
    uint32_t weights[Vecs / 2][4];
    this->online_softmax(scores, first, correction, scale.enlarged(kFactor));
    this->rescale(correction);
    apply_scales(scores, values, kFactor);
    weights_to_bf16(scores, weights);
#pragma unroll
    for (int k = 0; k < Vecs / 2; ++k) {
      const auto of_key = [&](int key) {
        const QuantizedVector<Dim>& value = values[16 * k + threadIdx.x % 4 * 2 + key];
        return value.template run<Columns / 32>(column / Columns * 8 + threadIdx.x % 32 / 4);
      };
      const auto v0 = of_key(0), v1 = of_key(1), v8 = of_key(8), v9 = of_key(9);
#pragma unroll
      for (int d = 0; d < Columns / 8; ++d) {
        mma(this->out[d], weights[k], value_pair(v0.at[d / 4], v1.at[d / 4], d % 4),
            value_pair(v8.at[d / 4], v9.at[d / 4], d % 4));
      }
    }
  }

  __device__ void write(PartialRow<Dim>* rows, int first, int count) {
    if constexpr (kFp8) this->rescale({kFactor, kFactor});
    WarpAttention<Dim, Columns>::template write<1, Columns / 8>(rows, first, count);
  }

  template <int Vecs>
  __device__ static void apply_scales(float (&scores)[Vecs][4], const QuantizedVector<Dim>* vectors,
                                      float factor) {
#pragma unroll
    for (int i = 0; i < 4 * Vecs; ++i) {
      float& score = scores[i / 4][i % 4];
      score *= vectors[i / 4 * 8 + threadIdx.x % 4 * 2 + i % 2].scale;
      score *= factor;  // last, so that a weight of 0 stays 0 at any scale
    }
  }
};

}  // namespace tandem
