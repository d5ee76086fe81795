// The grid of the two memory-bound passes around the fused kernel: a thread for every 8 elements of Q.
#pragma once
#include "attention/arguments.cuh"

constexpr int ROW_PASS_THREADS = DS_ROW_PASS_THREADS;
constexpr int ROW_CHUNKS = DIM / 8;

// A block takes neighbouring tokens of one head, which are contiguous in the sum of dQ. Neighbouring
// blocks take neighbouring heads, which are contiguous in the other tensors.
struct RowChunk {
  int batch, head, token, chunk;

  DEVICE explicit RowChunk(const Call& call) {
    constexpr int TOKENS = ROW_PASS_THREADS / ROW_CHUNKS;
    const uint32_t blocks_per_row = (call.q_len + TOKENS - 1) / TOKENS;
    const uint32_t tokens_block = blockIdx.x / call.heads;
    batch = tokens_block / blocks_per_row;
    head = blockIdx.x % call.heads;
    token = tokens_block % blocks_per_row * TOKENS + threadIdx.x / ROW_CHUNKS;
    chunk = threadIdx.x % ROW_CHUNKS;
  }

  DEVICE uint4& in(const Strided& tensor) const {
    const int64_t row = batch * tensor.batch_stride + token * tensor.token_stride + head * tensor.head_stride;
    return tensor.data[row + chunk];
  }
};
