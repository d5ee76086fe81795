// What the host passes to the kernels. backends/cuda/arguments.py mirrors these and asserts the layout.
//
// Every kernel keeps a tile of "rows" resident while "columns" stream past. Rows are queries and columns
// keys in the forward and dQ kernels; in the dK/dV kernels it is the other way round.
#pragma once
#include "config.cuh"

// Rows `begin` to `end` of one document. Row r sits at column r + diagonal.
struct alignas(16) Tile {
  int document, batch;
  int row_start, begin, end;  // row_start and column_start are the document's first tokens
  int column_start, columns;
  int diagonal;
};

// A step that a block layout does not hide.
struct ListedStep {
  int column;
  int member;       // which of the unit's query heads
  uint32_t blocks;  // 4 bits a warp: the blocks of 16 columns that its rows see
};

struct ListRange {
  int first, count;
};

// The work of one kernel: every tile, once for every unit. A unit is the heads that a block takes together.
struct Schedule {
  const Tile* tiles;
  const ListRange* ranges;  // [tile, unit], with a layout
  const ListedStep* listed_steps;
  int tile_count;
  int units;
  uint32_t last_item;  // tile_count * units - 1
  int section_units;  // all tiles run for so many units before the next units begin
  int stack_log2;     // a slab holds 2^stack_log2 query heads, for fewer tokens
  int members;        // if rows are keys, the query heads that a unit walks through
  int before, after;  // a row sees so many columns on each side of its own
};

struct Call {
  uint32_t* claimed;  // counts work items; it is zero before and after each kernel
  float* lse;         // these four are [batch, heads, q_len]
  const float* dlse;  // may be null
  float* lse_log2;    // +inf for a row that sees nothing, so that its probabilities are zero
  float* delta;       // sum(out * dout) - dlse
  float* dq_sum;      // see attention/dq_sum.cuh
  const float* sinks;  // may be null
  const float* slopes;
  const uint64_t* seed;
  int heads, group, q_len;
  int slopes_stride;  // between documents
  uint32_t drop_below;
  float keep_scale;
  float scale;
  float tanh_scale;  // scale / softcap
  float unit_log2;   // takes a score, or its tanh under softcap, to a base-2 logit

  DEVICE int64_t row_index(int batch, int head, int token) const {
    return (int64_t(batch) * heads + head) * q_len + token;
  }
};

// A tensor that is read without TMA. Strides count 16-byte chunks.
struct Strided {
  uint4* data;
  int64_t batch_stride, token_stride, head_stride;
};
