// A thread's place in the block, and the registers of its warpgroup.
#pragma once
#include "config.cuh"

constexpr uint32_t ALL_LANES = 0xffffffffu;

DEVICE int lane_index() { return threadIdx.x % 32; }

// The shuffle tells the compiler that all lanes agree, so it can use uniform registers and branches.
DEVICE int uniform(int value) { return __shfl_sync(ALL_LANES, value, 0); }

// True in one lane of a converged warp, always the same one.
DEVICE bool elected() {
  uint32_t chosen;
  asm volatile("{ .reg .pred p; elect.sync _|p, 0xffffffff; selp.b32 %0, 1, 0, p; }" : "=r"(chosen));
  return chosen;
}

DEVICE uint32_t shared_address(const void* pointer) {
  return static_cast<uint32_t>(__cvta_generic_to_shared(pointer));
}

template <int REGISTERS>
DEVICE void shrink_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(REGISTERS));
}

template <int REGISTERS>
DEVICE void grow_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(REGISTERS));
}
