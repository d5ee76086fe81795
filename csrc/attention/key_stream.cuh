// What the forward and dQ kernels share: queries are resident, and K and V stream through one ring.
#pragma once
#include "attention/scheduler.cuh"

using KeyTile = SharedTile<STEP>;
using Slabs = Slab[WARPGROUPS];

// Wide heads leave no room to stage the result, which then goes out through Q's place.
constexpr bool STAGED = DIM <= 128;

// As many as fit beside so many resident `Slabs`.
__host__ __device__ constexpr int ring_slots(int resident) {
  const int fitting = (TILE_BYTES - (resident + STAGED) * sizeof(Slabs)) / sizeof(KeyTile);
  return fitting < 12 ? fitting : 12;
}

template <int SLOTS>
struct KeyStream {
  KeyTile tiles[SLOTS];
  Step steps[SLOTS];
  RingBarriers<SLOTS> barriers;

  DEVICE void load(Ring<SLOTS>& ring, const Ragged& tensor, const Work& work, Step step) {
    const int slot = ring.next_empty();
    if (elected()) {
      steps[slot] = step;
      ring.full(slot).arrive_expecting(sizeof(KeyTile));
      tensor.load(tiles[slot], work.columns_from(step.column, work.column_head), ring.full(slot));
    }
  }
};

// Stores a warp's rows of the result. Unless STAGED, it also releases Q's slot.
template <int Q_SLOTS>
DEVICE void store_query_rows(const Ragged& result, const Fragment<DIM>& values, Rows rows, const Slabs* q,
                             Ring<Q_SLOTS>& q_ring, int q_slot, int warp) {
  result.store(values, q[STAGED ? Q_SLOTS : q_slot][warp / 4].warp_rows(warp % 4), rows);
  if (!STAGED) {
    wait_until_stores_are_read();
    q_ring.release(q_slot);
  }
}
