// A kernel's entry: one warp loads, and WARPGROUPS warpgroups compute with nearly all the registers.
#pragma once
#include "attention/work.cuh"

// The including file defines the types `Tensors` and `Shared`, and the functions `load` and `compute`.
// The fused kernel also defines `open`, for all warps, and `assist`, for the three beside the loading one.
template <typename Shared, typename Tensors>
DEVICE void specialise_warps(const Tensors& tensors, const Schedule& schedule, const Call& call) {
  static_assert(sizeof(Shared) <= DS_SHARED_BYTES);
  extern __shared__ __align__(1024) char memory[];
  Shared& shared = *reinterpret_cast<Shared*>(memory);
  if (threadIdx.x == 0) {
    shared.queue.barriers.init();
    shared.init();
    fence_async_proxy();
  }
  const int warp = uniform(threadIdx.x / 32);
  if constexpr (FUSED) open(shared, warp, schedule, call);
  __syncthreads();

  if (warp >= WARPS) {
    shrink_registers<WARPGROUPS == 2 ? 24 : 32>();
    if (warp == WARPS) {
      load(shared, tensors, schedule, call);
    } else if constexpr (FUSED) {
      assist(shared, warp, schedule, call);
    }
  } else {
    grow_registers<WARPGROUPS == 2 ? 240 : 160>();
    compute(shared, warp, tensors, schedule, call);
  }
}

#define SPECIALISED_KERNEL(NAME)                                                              \
  extern "C" __global__ void __launch_bounds__(THREADS, 1)                                    \
      NAME(const __grid_constant__ Tensors tensors, const __grid_constant__ Schedule schedule, \
           const __grid_constant__ Call call) {                                               \
    specialise_warps<Shared>(tensors, schedule, call);                                        \
  }
