// A block's unit of work, and the queue through which its loading warp hands them to the others.
#pragma once
#include "attention/arguments.cuh"
#include "tile/ragged.cuh"
#include "tile/ring.cuh"

enum RowsAre { QUERIES, KEYS };

// It stays in shared memory: registers are too scarce for what is needed once per item.
struct Work {
  Tile tile;
  int row_head;     // the first one, if heads are stacked
  int column_head;  // the first of the members, if rows are keys
  int unit;
  int steps;        // at least 1; 0 ends the block

  // The rows of a computing warp; those of a warpgroup's first warp begin its slab.
  DEVICE Rows rows_of(int warp, const Schedule& schedule) const {
    const int stack_log2 = FUSED || LAYOUT ? 0 : schedule.stack_log2;  // a constant saves them a register
    const int tokens = SLAB_ROWS >> stack_log2, row = warp % 4 * WARP_ROWS;
    return {tile.batch, tile.row_start, tile.end, tile.begin + warp / 4 * tokens + (row & (tokens - 1)),
            row_head + (row << stack_log2) / SLAB_ROWS};
  }

  // Where a warp's dK and dV go. Units that share a key head each write their part as a head of its own.
  DEVICE Rows key_results_of(int warp) const {
    return {tile.batch, tile.row_start, tile.end, tile.begin + warp * WARP_ROWS, unit};
  }

  DEVICE Progress& progress(const Schedule& schedule, const Call& call) const {
    return call.dq_sum.progress[schedule.progress_index(tile, unit)];
  }

  DEVICE Rows columns_from(int column, int head) const {
    return {tile.batch, tile.column_start, tile.columns, column, head};
  }

  // Resident rows wait for the previous item to make room, so they are first fetched as far as L2.
  DEVICE void prefetch_rows(const Ragged& tensor, const Schedule& schedule, int slabs = WARPGROUPS) const {
    UNROLL for (int slab = 0; slab < slabs; ++slab) tensor.prefetch(rows_of(4 * slab, schedule));
  }

  template <int SLABS>
  DEVICE void load_rows(Slab (&slabs)[SLABS], const Ragged& tensor, const Schedule& schedule,
                        Barrier& landed) const {
    UNROLL for (int slab = 0; slab < SLABS; ++slab) {
      tensor.load(slabs[slab], rows_of(4 * slab, schedule), landed);
    }
  }
};

struct WorkQueue {
  static constexpr int SLOTS = 4;
  Work items[SLOTS];
  RingBarriers<SLOTS> barriers;
};

// Runs `compute(work)` in a computing warp for each of the block's items.
template <typename Compute>
DEVICE void for_each_item(WorkQueue& queue, Compute compute) {
  Ring ring(queue.barriers);
  while (true) {
    const int slot = ring.next_full();
    const int steps = uniform(queue.items[slot].steps);
    if (steps == 0) break;
    compute(queue.items[slot], steps);
    __syncwarp();
    ring.release(slot);
    __syncwarp();
  }
  wait_until_stores_are_read();
}
