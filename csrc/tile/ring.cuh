// A queue of buffers in shared memory, between the warps that fill them and the warps that read them.
#pragma once
#include "ptx/barrier.cuh"

template <int SLOTS>
struct RingBarriers {
  Barrier full[SLOTS], empty[SLOTS];

  DEVICE void init(int filling_arrivals = 1, int reading_warps = WARPS) {
    for (int slot = 0; slot < SLOTS; ++slot) {
      full[slot].init(filling_arrivals);
      empty[slot].init(reading_warps);
    }
  }
};

// One warp's place in a ring. A warp either fills or reads through it.
template <int SLOTS>
struct Ring {
  RingBarriers<SLOTS>& barriers;
  uint32_t position = 0;

  DEVICE explicit Ring(RingBarriers<SLOTS>& barriers) : barriers(barriers) {}

  // The next slot, once its readers have released it.
  DEVICE int next_empty() { return next(barriers.empty, 1); }

  // The next slot, once it is filled.
  DEVICE int next_full() { return next(barriers.full, 0); }

  DEVICE Barrier& full(int slot) { return barriers.full[slot]; }

  DEVICE void publish(int slot) {
    if (elected()) barriers.full[slot].arrive();
  }

  DEVICE void release(int slot) {
    if (elected()) barriers.empty[slot].arrive();
  }

  // For a slot that the lanes read with ordinary loads.
  DEVICE void release_after_loads(int slot) {
    __syncwarp();
    release(slot);
  }

 private:
  DEVICE int next(Barrier* awaited, uint32_t laps_ahead) {
    const uint32_t slot = position % SLOTS, lap = position / SLOTS;
    awaited[slot].wait((lap + laps_ahead) % 2);
    ++position;
    return slot;
  }
};
