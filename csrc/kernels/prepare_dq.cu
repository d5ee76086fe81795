// Before the fused kernel: saves each query's statistics and clears the sum of dQ.
#include "attention/dq_sum.cuh"
#include "attention/gradient.cuh"
#include "attention/row_pass.cuh"

extern "C" __global__ void __launch_bounds__(ROW_PASS_THREADS)
    ds_attn_prepare_dq(const Strided out, const Strided dout, const __grid_constant__ Call call) {
  const RowChunk at(call);
  const bool exists = at.token < call.q_len;
  const int64_t index = call.row_index(at.batch, at.head, at.token);
  float dot = 0.f, lse, dlse;
  if (exists) {
    const uint4 left = __ldcs(&at.in(out)), right = at.in(dout);
    lse = call.lse[index];
    dlse = call.dlse ? call.dlse[index] : 0.f;
    float4* sum = reinterpret_cast<float4*>(dq_sum_row(call, at.batch, at.head, at.chunk / 8, at.token));
    sum[at.chunk % 8] = sum[at.chunk % 8 + 8] = {};
    dot = add_dot_product(add_dot_product(dot, left.x, right.x), left.y, right.y);
    dot = add_dot_product(add_dot_product(dot, left.z, right.z), left.w, right.w);
  }
  UNROLL for (int lanes = ROW_CHUNKS / 2; lanes > 0; lanes /= 2) {
    dot += __shfl_xor_sync(ALL_LANES, dot, lanes);
  }
  if (exists && at.chunk == 0) QueryStatistics::of(lse, dlse, dot).save(call, index);
}
