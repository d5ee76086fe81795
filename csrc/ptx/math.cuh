// One-instruction functions, and pairs of 16-bit floats.
#pragma once
#include "config.cuh"

#define APPROXIMATE(NAME, OPCODE)              \
  DEVICE float NAME(float x) {                 \
    float y;                                   \
    asm(OPCODE " %0, %1;" : "=f"(y) : "f"(x)); \
    return y;                                  \
  }
APPROXIMATE(fast_exp2, "ex2.approx.ftz.f32")
APPROXIMATE(fast_log2, "lg2.approx.ftz.f32")
APPROXIMATE(fast_reciprocal, "rcp.approx.ftz.f32")
APPROXIMATE(fast_tanh, "tanh.approx.f32")

DEVICE uint32_t pack_pair(float first, float second) {
  uint32_t pair;
  if constexpr (BF16) {
    asm("cvt.rn.bf16x2.f32 %0, %2, %1;" : "=r"(pair) : "f"(first), "f"(second));
  } else {
    asm("cvt.rn.f16x2.f32 %0, %2, %1;" : "=r"(pair) : "f"(first), "f"(second));
  }
  return pair;
}

DEVICE float2 unpack_pair(uint32_t pair) {
  float2 values;
  if constexpr (BF16) {
    values = {__uint_as_float(pair << 16), __uint_as_float(pair & 0xffff0000u)};
  } else {
    asm("{ .reg .f16 a, b; mov.b32 {a, b}, %2; cvt.f32.f16 %0, a; cvt.f32.f16 %1, b; }"
        : "=f"(values.x), "=f"(values.y)
        : "r"(pair));
  }
  return values;
}

DEVICE float add_dot_product(float sum, uint32_t left_pair, uint32_t right_pair) {
  const float2 left = unpack_pair(left_pair), right = unpack_pair(right_pair);
  return fmaf(left.y, right.y, fmaf(left.x, right.x, sum));
}

DEVICE float add_dot_product(float sum, uint4 left, uint4 right) {
  sum = add_dot_product(add_dot_product(sum, left.x, right.x), left.y, right.y);
  return add_dot_product(add_dot_product(sum, left.z, right.z), left.w, right.w);
}
