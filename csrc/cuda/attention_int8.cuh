// Attention over an int8 cache. attention.cu takes the integers straight from shared memory, with
// Int8WarpAttention. The other kernels first dequantize them to a tile of bfloat16, with Int8Copy.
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
  template <int TileKeys = Keys>
  __device__ static int index(int i, int subtile) {
    return tile_index<TileKeys>(threadIdx.x % Threads / 8, threadIdx.x % 8) +
           (subtile * TileKeys + i * kStride) * 8;
  }
};

// Conversion instructions are slow. So each code, plus 128, is put into the mantissa of the float
// 2^15 where one step is worth 1, and one multiply-add removes both offsets and scales it.
__device__ inline uint4 dequantize_vec(uint2 codes, float scale) {
  const float offset = -(32768 + 128) * scale;
  const auto value = [&](int i) {
    const uint32_t word = (i < 4 ? codes.x : codes.y) ^ 0x80808080;
    return fmaf(__uint_as_float(__byte_perm(word, 0x47000000, 0x7404 | i % 4 << 4)), scale, offset);
  };
  return {pack_bf16x2(value(0), value(1)), pack_bf16x2(value(2), value(3)),
          pack_bf16x2(value(4), value(5)), pack_bf16x2(value(6), value(7))};
}

// One thread's part of a tile. Other work between `fetch` and `store` hides the wait for memory.
template <int Dim, int Keys, int Threads>
struct Int8Copy {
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

  template <int TileKeys = Keys>
  __device__ void store(Bf16x8* tile) const {
#pragma unroll
    for (int i = 0; i < Locations::kCount; ++i) {
#pragma unroll
      for (int subtile = 0; subtile < Dim / 64; ++subtile) {
        reinterpret_cast<uint4*>(tile)[Locations::template index<TileKeys>(i, subtile)] =
            dequantize_vec(codes[i][subtile], scales[i]);
      }
    }
  }
};

// A key or a value in shared memory. The scale's 16 bytes also move each to other memory banks.
template <int Dim>
struct alignas(16) Int8Vector {
  uint32_t words[Dim / 4];
  float scale;

  // The `part`th run of `Words`.
  template <int Words>
  __device__ auto run(int part) const {
    struct alignas(Words < 4 ? 8 : 16) Run {
      uint32_t at[Words];
    };
    return reinterpret_cast<const Run*>(words)[part];
  }
};

// Starts one thread's part in copying a tile of one slab's vectors.
template <int Dim, int Keys, int Threads>
__device__ void copy_vectors(Int8Vector<Dim>* tile, const KVCache& cache,
                             const KeyLocations<Keys, Threads>& locations, int slab) {
  const int part = threadIdx.x % 8;
#pragma unroll
  for (int i = 0; i < locations.kCount; ++i) {
    Int8Vector<Dim>& target = tile[threadIdx.x / 8 + i * locations.kStride];
    const Bf16* start = cache.vector(locations.blocks[i], slab, 0);
    const Bf16* codes = start + locations.slots[i] * Dim / 2;
    const auto* scales = reinterpret_cast<const float*>(start + cache.block_size * Dim / 2);
    Bf16x8* own = reinterpret_cast<Bf16x8*>(target.words) + part;
    if (part < Dim / 16) copy_async(own, codes + 8 * part, true);
    if (part == 7) copy_async(&target.scale, scales + locations.slots[i]);
  }
}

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

// The scales multiply the scores and the weights, which are far fewer than the integers. A head's
// columns are shuffled, so that each lane's lie side by side in memory.
template <int Dim>
struct Int8WarpAttention : WarpAttention<Dim> {
  __device__ void set_query(int half, const Bf16* q) {
    const uint2* fours = reinterpret_cast<const uint2*>(q + threadIdx.x % 4 * Dim / 4);
#pragma unroll
    for (int d = 0; d < Dim / 16; ++d) {
      const uint2 four = fours[d];
      this->query[d][half] = __byte_perm(four.x, four.y, 0x5410);
      this->query[d][half + 2] = __byte_perm(four.x, four.y, 0x7632);
    }
  }

  template <int, int Vecs>
  __device__ void score(float (&scores)[Vecs][4], const Int8Vector<Dim>* keys) const {
#pragma unroll
    for (int k = 0; k < Vecs; ++k) {
      const auto own = keys[8 * k + threadIdx.x % 32 / 4].template run<Dim / 16>(threadIdx.x % 4);
#pragma unroll
      for (int d = 0; d < Dim / 16; ++d) {
        mma(scores[k], this->query[d], even_bytes_to_bf16(own.at[d]),
            even_bytes_to_bf16(own.at[d] >> 8));
      }
    }
    apply_scales(scores, keys);
  }

  template <int, int Vecs>
  __device__ void add_values(float (&scores)[Vecs][4], const Int8Vector<Dim>* values, int first) {
    float correction[2];
    uint32_t weights[Vecs / 2][4];
    this->online_softmax(scores, first, correction);
    this->rescale(correction);
    apply_scales(scores, values);
    weights_to_bf16(scores, weights);
#pragma unroll
    for (int k = 0; k < Vecs / 2; ++k) {
      const auto of_key = [&](int key) {
        const Int8Vector<Dim>& value = values[16 * k + threadIdx.x % 4 * 2 + key];
        return value.template run<Dim / 32>(threadIdx.x % 32 / 4);
      };
      const auto v0 = of_key(0), v1 = of_key(1), v8 = of_key(8), v9 = of_key(9);
#pragma unroll
      for (int d = 0; d < Dim / 8; d += 2) {
        const int bytes = d % 4 ? 0x7632 : 0x5410;
        const uint32_t low = __byte_perm(v0.at[d / 4], v1.at[d / 4], bytes);
        const uint32_t high = __byte_perm(v8.at[d / 4], v9.at[d / 4], bytes);
        mma(this->out[d], weights[k], even_bytes_to_bf16(low), even_bytes_to_bf16(high));
        mma(this->out[d + 1], weights[k], even_bytes_to_bf16(low >> 8),
            even_bytes_to_bf16(high >> 8));
      }
    }
  }

  __device__ void write(PartialRow<Dim>* rows) const {
    WarpAttention<Dim>::template write<1, Dim / 8>(rows);
  }

  template <int Vecs>
  __device__ static void apply_scales(float (&scores)[Vecs][4], const Int8Vector<Dim>* vectors) {
#pragma unroll
    for (int i = 0; i < 4 * Vecs; ++i) {
      scores[i / 4][i % 4] *= vectors[i / 4 * 8 + threadIdx.x % 4 * 2 + i % 2].scale;
    }
  }
};

}  // namespace tandem
