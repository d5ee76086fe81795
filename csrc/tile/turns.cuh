// Warpgroups start their products in turn. Left alone they fall into step, and the tensor cores then
// idle while all of them compute exponentials.
#pragma once
#include "ptx/barrier.cuh"

struct Turns {
  const int warpgroup;

  DEVICE explicit Turns(int warpgroup) : warpgroup(warpgroup) {
    if (warpgroup == WARPGROUPS - 1) pass();
  }

  DEVICE void take() const { named_sync(1 + warpgroup, 2 * 128); }
  DEVICE void pass() const { named_arrive(warpgroup == WARPGROUPS - 1 ? 1 : 2 + warpgroup, 2 * 128); }
  DEVICE void skip() const { take(); pass(); }
};
