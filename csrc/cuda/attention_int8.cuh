// From an int8 cache to tiles of bfloat16 in shared memory, by way of registers.
#pragma once

#include "attention_tiles.cuh"

namespace tandem {

// Where one thread's keys of a tile lie in the cache. Eight neighbours among `Threads` share a key.
// Positions from `end` on repeat the last, because the cache may hold anything there.
template <int Keys, int Threads>
struct KeyPlaces {
  static constexpr int kStride = Threads / 8, kCount = Keys / kStride;
  static_assert(kStride % 8 == 0, "all of a thread's octets are swizzled alike");
  int blocks[kCount], slots[kCount];

  __device__ KeyPlaces(const Cache& cache, const RowTile& tile, int first, int end) {
    const int own = first + threadIdx.x % Threads / 8, shift = __ffs(cache.block_size) - 1;
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      const int position = min(own + i * kStride, end - 1);
      blocks[i] = tile.blocks[position >> shift];
      slots[i] = position & (cache.block_size - 1);
    }
  }

  // This thread's octet of its key `i`, in one of the tile's panels.
  template <int TileKeys = Keys>
  __device__ static int index(int i, int panel) {
    return tile_index<TileKeys>(threadIdx.x % Threads / 8, threadIdx.x % 8) +
           (panel * TileKeys + i * kStride) * 8;
  }
};

// Conversion instructions are slow. So each code, plus 128, is put where a float of 2^15 has its
// units, and one multiply-add takes both offsets away.
__device__ inline uint4 widen_octet(uint2 codes, float scale) {
  const float offset = -(32768 + 128) * scale;
  const auto value = [&](int i) {
    const uint32_t word = (i < 4 ? codes.x : codes.y) ^ 0x80808080;
    return fmaf(__uint_as_float(__byte_perm(word, 0x47000000, 0x7404 | i % 4 << 4)), scale, offset);
  };
  return {narrow_pair(value(0), value(1)), narrow_pair(value(2), value(3)),
          narrow_pair(value(4), value(5)), narrow_pair(value(6), value(7))};
}

// One thread's part of a tile. Other work between `fetch` and `store` hides the wait for memory.
template <int Dim, int Keys, int Threads>
struct Int8Copy {
  using Places = KeyPlaces<Keys, Threads>;
  uint2 codes[Places::kCount][Dim / 64];
  float scales[Places::kCount];

  __device__ void fetch(const Cache& cache, const Places& places, int slab) {
#pragma unroll
    for (int i = 0; i < Places::kCount; ++i) {
      const int8_t* start = cache.vector<int8_t>(places.blocks[i], slab, 0);
      const auto* own = reinterpret_cast<const uint2*>(start + places.slots[i] * Dim);
#pragma unroll
      for (int panel = 0; panel < Dim / 64; ++panel) {
        codes[i][panel] = own[panel * 8 + threadIdx.x % 8];
      }
      scales[i] = *cache.scale(places.blocks[i], slab, places.slots[i]);
    }
  }

  template <int TileKeys = Keys>
  __device__ void store(Octet* tile) const {
#pragma unroll
    for (int i = 0; i < Places::kCount; ++i) {
#pragma unroll
      for (int panel = 0; panel < Dim / 64; ++panel) {
        reinterpret_cast<uint4*>(tile)[Places::template index<TileKeys>(i, panel)] =
            widen_octet(codes[i][panel], scales[i]);
      }
    }
  }
};

}  // namespace tandem
