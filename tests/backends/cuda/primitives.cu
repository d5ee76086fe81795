// One warpgroup runs each copy and each form of product once, on rows of one document.
#include "attention/arguments.cuh"
#include "tile/mma.cuh"
#include "tile/ragged.cuh"

struct Tensors {
  Ragged a, b, copy;
};

template <int N>
DEVICE void save(float* to, const Fragment<N>& fragment, int warp) {
  UNROLL for (int i = 0; i < fragment.SIZE; ++i) {
    to[(WARP_ROWS * warp + row_in_warp(half_of(i))) * DIM + column_at(place_of(i))] = fragment[i];
  }
}

extern "C" __global__ void primitives(const __grid_constant__ Tensors tensors, Rows rows,
                                      float (*results)[SLAB_ROWS * DIM]) {
  struct Shared {
    Slab a, b[1], staging;
    SharedTile<SLAB_ROWS, PANEL> product[1];
    Barrier landed;
  };
  extern __shared__ __align__(1024) char memory[];
  Shared& shared = *reinterpret_cast<Shared*>(memory);
  const int warp = uniform(threadIdx.x / 32);
  if (threadIdx.x == 0) {
    shared.landed.init(1);
    fence_async_proxy();
    shared.landed.arrive_expecting(2 * sizeof(Slab));
    tensors.a.load(shared.a, rows, shared.landed);
    tensors.b.load(shared.b[0], rows, shared.landed);
  }
  __syncthreads();
  shared.landed.wait(0);

  Fragment<DIM> copy, sum;
  UNROLL for (int block = 0; block < DIM / 16; ++block) {
    uint32_t pairs[4];
    load_matrices(pairs, shared.a.warp_rows(warp).lane_address(block));
    UNROLL for (int i = 0; i < 4; ++i) {
      const float2 pair = unpack_pair(pairs[i]);
      copy[8 * block + 2 * i] = pair.x, copy[8 * block + 2 * i + 1] = pair.y;
    }
  }
  save(results[0], copy, warp);
  rows.first += WARP_ROWS * warp;
  tensors.copy.store(copy, shared.staging.warp_rows(warp), rows);

  Fragment<SLAB_ROWS> scores, transposed;
  start_product(scores, shared.a, shared.b[0]);
  finish<0>(scores);
  save(results[1], scores, warp);

  auto product = scores.packed();
  shared.product[0].warp_rows(warp).write(product);
  complete_warp_writes();
  __syncthreads();
  sum.clear();
  start_accumulating(sum, product, shared.b[0]);
  start_transposed_product(transposed, shared.product, 0, shared.b, PANELS - 1);
  finish<0>(sum, transposed);
  save(results[2], sum, warp);
  save(results[3], transposed, warp);
  wait_until_stores_are_read();
}
