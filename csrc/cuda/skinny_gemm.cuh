#pragma once

#include "../kernels.h"

namespace tandem {

// out = x * weight^T + bias, where x has a row for each token.
struct Product {
  Matrix x, weight;
  const Bf16* bias;
  void* out;
  bool out_is_float;
};

// Right for any number of tokens, but it reads the weights again for every 32.
void multiply_few_tokens(const Product& p);

}  // namespace tandem
