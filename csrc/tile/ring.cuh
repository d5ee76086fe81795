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
  DEVICE int next_empty() {
    barriers.empty[position % SLOTS].wait((position / SLOTS + 1) % 2);
    return advance();
  }

  // The next slot, once it is filled.
  DEVICE int next_full() {
    peek_full();
    return advance();
  }

  DEVICE int peek_full() {
    barriers.full[position % SLOTS].wait(position / SLOTS % 2);
    return position % SLOTS;
  }

  DEVICE int advance() { return position++ % SLOTS; }

  DEVICE Barrier& full(int slot) { return barriers.full[slot]; }

  DEVICE void publish(int slot) {
    if (elected()) barriers.full[slot].arrive();
  }

  DEVICE void release(int slot) {
    if (elected()) barriers.empty[slot].arrive();
  }
};
