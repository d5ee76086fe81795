// A [batch, tokens, heads, dim] tensor that TMA clips at the end of any document. Loads past the end
// give zeros, so a neighbour's NaN never comes in, and stores past it are dropped.
//
// TMA clips only at the end of an axis. So the row axis is EXTENT long, and we address it such that the
// document ends where the axis does. A second axis with the same stride moves that place to the
// document's real end, and a third takes away the EXTENT rows again by wrapping around 2^64.
// backends/cuda/tensor_map.py builds the map.
#pragma once
#include "tile/shared_tile.cuh"

constexpr int EXTENT = 1 << 30;

// Rows from `first` on of a document of `length` tokens that begins at token `start` of a batch row.
struct Rows {
  int batch, start, length, first, head;
};

struct Ragged {
  TensorMap map;
  int batch_stride;  // in tokens

  template <int ROWS>
  DEVICE void load(SharedTile<ROWS>& tile, Rows rows, Barrier& landed) const {
    UNROLL for (int panel = 0; panel < PANELS; ++panel) {
      tma_load(tile.address() + panel * tile.PANEL_BYTES, map, coordinates(rows, panel), landed);
    }
  }

  DEVICE void prefetch(Rows rows) const {
    UNROLL for (int panel = 0; panel < PANELS; ++panel) tma_prefetch(map, coordinates(rows, panel));
  }

  // Each warp sends its own 16 rows, so warps need not wait for each other.
  DEVICE void store(const Fragment<DIM>& values, WarpRows staging, Rows rows) const {
    const Packed<DIM> packed = values.packed();
    wait_until_stores_are_read();
    staging.write(packed);
    complete_warp_writes();
    if (elected()) {
      UNROLL for (int panel = 0; panel < PANELS; ++panel) {
        tma_store(map, coordinates(rows, panel), staging.address + panel * staging.panel_bytes);
      }
      commit_stores();
    }
  }

 private:
  DEVICE Coordinates coordinates(Rows rows, int panel) const {
    return {panel * PANEL, EXTENT - rows.length + rows.first, rows.head,
            rows.batch * batch_stride + rows.start + rows.length, EXTENT};
  }
};
