// Matrix products of a warpgroup. Each call starts one group of wgmmas; `finish` waits for groups.
#pragma once
#include "tile/shared_tile.cuh"

// product = left * right^T
//
// `left` is read from shared memory every time. Keeping it in registers would be up to 4% faster, but
// ptxas 12.8 and 13.0 can overwrite a register operand that outlives its wgmma, silently.
template <int N>
DEVICE void start_product(Fragment<N>& product, const Slab& left, const SharedTile<N>& right) {
  const Descriptor first_left = left.descriptor(), first_right = right.descriptor();
  wgmma_fence();
  UNROLL for (int block = 0; block < DIM / 16; ++block) {
    const Descriptor a = first_left + left.column_block(block), b = first_right + right.column_block(block);
    Wgmma<N>::template from_shared<INNER_MAJOR, INNER_MAJOR>(product.values, a, b, block > 0);
  }
  wgmma_commit();
}

// sum += left * right
template <int K>
DEVICE void start_accumulating(Fragment<DIM>& sum, Packed<K>& left, const SharedTile<K>& right) {
  const Descriptor first = right.descriptor();
  UNROLL for (int i = 0; i < left.SIZE; ++i) asm volatile("" : "+r"(left.pairs[i])::"memory");
  sum.pin();
  wgmma_fence();
  UNROLL for (int block = 0; block < K / 16; ++block) {
    Wgmma<DIM>::template from_registers<OUTER_MAJOR>(sum.values, &left.pairs[4 * block],
                                                     first + right.row_block(block), true);
  }
  wgmma_commit();
}

// product = (a panel of left)^T * (a panel of right), where each is a stack of SLABS slabs.
template <int SLABS, int COLUMNS>
DEVICE void start_transposed_product(Fragment<PANEL>& product,
                                     const SharedTile<SLAB_ROWS, COLUMNS> (&left)[SLABS], int left_panel,
                                     const Slab (&right)[SLABS], int right_panel) {
  const Descriptor first_left = left[0].descriptor() + left_panel * Slab::PANEL_BYTES;
  const Descriptor first_right = right[0].descriptor() + right_panel * Slab::PANEL_BYTES;
  wgmma_fence();
  UNROLL for (int block = 0; block < 4 * SLABS; ++block) {
    const int slab = block / 4, offset = Slab::row_block(block % 4);
    const Descriptor a = first_left + (slab * sizeof(left[0]) + offset);
    const Descriptor b = first_right + (slab * sizeof(Slab) + offset);
    Wgmma<PANEL>::from_shared<OUTER_MAJOR, OUTER_MAJOR>(product.values, a, b, block > 0);
  }
  wgmma_commit();
}

// Waits for all but the latest PENDING products. `results` are those that may be used afterwards.
template <int PENDING, typename... Fragments>
DEVICE void finish(Fragments&... results) {
  wgmma_wait<PENDING>();
  (results.pin(), ...);
}
