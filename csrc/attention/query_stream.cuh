// The loading side of the dK/dV kernels: K and V are resident, while Q, dO and the queries' statistics
// stream past, for every head of the group.
#pragma once
#include "attention/scheduler.cuh"

using QueryTile = SharedTile<STEP>;

struct Tensors {
  Ragged k, v, q, dout, dk, dv;
};

// One value a column, in an order that puts those of a thread side by side.
struct alignas(16) ColumnValues {
  float values[STEP];

  DEVICE float& of_column(int column) {
    return values[column / 16 * 16 + column % 8 / 2 * 4 + column / 8 % 2 * 2 + column % 2];
  }

  DEVICE float of_element(int i) const {
    const float4 four = reinterpret_cast<const float4*>(values)[place_of(i) / 4 * 4 + lane_index() % 4];
    const int place = place_of(i) % 4;
    return place == 0 ? four.x : place == 1 ? four.y : place == 2 ? four.z : four.w;
  }
};

template <int KEY_SLABS, int KV_SLOTS>
struct KeyTiles {
  Slab k[KV_SLOTS][KEY_SLABS], v[KV_SLOTS][KEY_SLABS];
};

template <int SLOTS>
struct QueryTiles {
  QueryTile q[SLOTS], dout[SLOTS];
};

template <int KV_SLOTS, int SLOTS>
struct StreamState {
  ColumnValues lse_log2[SLOTS], delta[SLOTS];
  Step steps[SLOTS];
  RingBarriers<KV_SLOTS> kv_barriers;
  RingBarriers<SLOTS> barriers;

  DEVICE void init() {
    kv_barriers.init();
    barriers.init(1 + 32);  // TMA's bytes, and each lane's statistics
  }
};

template <typename Shared>
DEVICE void load_query_stream(Shared& shared, const Tensors& tensors, const Schedule& schedule, const Call& call) {
  Ring kv_ring(shared.stream.kv_barriers);
  Ring ring(shared.stream.barriers);
  claim_items<KEYS>(shared.queue, schedule, call, [&](const Work& work, Walk<KEYS>& walk) {
    if (elected()) {
      work.prefetch_rows(tensors.k, schedule, Shared::KEY_SLABS);
      work.prefetch_rows(tensors.v, schedule, Shared::KEY_SLABS);
    }
    for (int index = 0; index < work.steps; ++index) {
      const Step step = walk.next(work, schedule, call);
      const int slot = ring.next_empty();
      if (elected()) {
        shared.stream.steps[slot] = step;
        ring.full(slot).arrive_expecting(2 * sizeof(QueryTile));
        const Rows queries = work.columns_from(step.column, step.head);
        tensors.q.load(shared.queries.q[slot], queries, ring.full(slot));
        tensors.dout.load(shared.queries.dout[slot], queries, ring.full(slot));
      }
      const int column = step.column + lane_index(), columns_left = work.tile.columns - column;
      const int64_t from = call.row_index(work.tile.batch, step.head, work.tile.column_start + column);
      UNROLL for (int i = 0; i < STEP; i += 32) {
        copy_word(&shared.stream.lse_log2[slot].of_column(lane_index()) + i, call.lse_log2 + from + i, i < columns_left);
        copy_word(&shared.stream.delta[slot].of_column(lane_index()) + i, call.delta + from + i, i < columns_left);
      }
      ring.full(slot).arrive_after_copies();

      // The first queries need not wait for the previous item to let go of K and V.
      if (index == 0) {
        const int kv_slot = kv_ring.next_empty();
        if (elected()) {
          kv_ring.full(kv_slot).arrive_expecting(2 * sizeof(shared.keys.k[0]));
          work.load_rows(shared.keys.k[kv_slot], tensors.k, schedule, kv_ring.full(kv_slot));
          work.load_rows(shared.keys.v[kv_slot], tensors.v, schedule, kv_ring.full(kv_slot));
        }
      }
    }
  });
}
