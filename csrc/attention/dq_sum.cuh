// The fp32 sum of dQ, to which the fused kernel's blocks add: [batch, heads, panels, q_len, 64].
//
// A warp's 16 rows of a panel are contiguous, so one bulk add moves them, and nothing is padded per
// document. Inside a row, chunk c of 8 columns lies at place c ^ (token % 4), so that the warp's writes
// to shared memory have no bank conflicts.
#pragma once
#include "attention/arguments.cuh"
#include "tile/ragged.cuh"

constexpr int SUM_ROW_BYTES = PANEL * sizeof(float);

DEVICE float* dq_sum_row(const Call& call, int batch, int head, int panel, int token) {
  return call.dq_sum + (((int64_t(batch) * call.heads + head) * PANELS + panel) * call.q_len + token) * PANEL;
}

DEVICE int chunk_offset(int token, int chunk) { return ((chunk & 3) ^ (token & 3)) * 8 + (chunk & 4) * 8; }

// Adds a warp's rows, through WARP_ROWS * SUM_ROW_BYTES bytes of shared memory.
DEVICE void add_to_dq_sum(const Fragment<PANEL>& dq, void* staging, Rows rows, int panel, const Call& call) {
  const int token = rows.start + rows.first;
  float* first = static_cast<float*>(staging) + row_in_warp(0) * PANEL + column_at(0);
  wait_until_stores_are_read();
  UNROLL for (int i = 0; i < dq.SIZE; i += 2) {
    float* pair = first + chunk_offset(token + row_in_warp(0), i / 4) + half_of(i) * 8 * PANEL;
    *reinterpret_cast<float2*>(pair) = {dq[i], dq[i + 1]};
  }
  fence_async_proxy();
  __syncwarp();
  const int count = min(rows.length - rows.first, WARP_ROWS);
  if (count > 0 && !(DS_TUNE & 8) && elected()) {
    bulk_add(dq_sum_row(call, rows.batch, rows.head, panel, token), shared_address(staging), count * SUM_ROW_BYTES);
    commit_stores();
  }
}
