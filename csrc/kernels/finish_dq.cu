// After the fused kernel: scales the sum of dQ, and rounds it into dQ's own order.
#include "attention/dq_sum.cuh"
#include "attention/row_pass.cuh"

extern "C" __global__ void __launch_bounds__(ROW_PASS_THREADS)
    ds_attn_finish_dq(const Strided dq, const __grid_constant__ Call call) {
  const RowChunk at(call);
  if (at.token >= call.q_len) return;
  const float* row = dq_sum_row(call, at.batch, at.head, at.chunk / 8, at.token);
  const float4* chunk = reinterpret_cast<const float4*>(row + chunk_offset(at.token, at.chunk % 8));
  const float4 low = chunk[0], high = chunk[1];
  auto round = [&](float first, float second) { return pack_pair(first * call.scale, second * call.scale); };
  at.in(dq) = {round(low.x, low.y), round(low.z, low.w), round(high.x, high.y), round(high.z, high.w)};
}
