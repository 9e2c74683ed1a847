// Matmul for a few tokens, which matmul.cu chooses over cuBLASLt.
#pragma once

#include "../kernels.h"

namespace tandem {

// out = x * weight^T + bias, where x has a row for each token.
struct GemmParams {
  Matrix x, weight;
  const Bf16* bias;
  void* out;
  bool out_is_float;
};

// Correct for any number of tokens, but it reads the weights again for every 32.
void skinny_gemm(const GemmParams& p);

// For so few float outputs, such as a router's, that most SMs would be idle. It splits each sum.
bool is_narrow(const GemmParams& p);
void narrow_gemm(const GemmParams& p);

// On Hopper, for a decode step's tokens. Returns false if other kernels are faster.
bool try_plain_gemm(const GemmParams& p, bool deterministic);

}  // namespace tandem
