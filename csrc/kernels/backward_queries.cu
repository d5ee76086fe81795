// dQ = dS K, without atomics. Q and dO are resident; V and K stream past through one ring.
// It runs before the dK/dV kernel, for which it saves each query's statistics.
#include "attention/gradient.cuh"
#include "attention/scheduler.cuh"
#include "tile/mma.cuh"
#include "tile/turns.cuh"

using KeyTile = SharedTile<STEP>;
using Slabs = Slab[WARPGROUPS];

constexpr int RESIDENT_SLOTS = DIM > 128 || (DS_TUNE & 4) ? 1 : 2;
constexpr int SLOTS = at_most((TILE_BYTES - 2 * RESIDENT_SLOTS * sizeof(Slabs)) / sizeof(KeyTile), 16);
static_assert(STEP >= SLAB_ROWS && SLOTS >= WARPGROUPS, "the forward output passes through the ring");

struct Shared {
  Slabs q[RESIDENT_SLOTS];  // dQ goes out through it too
  Slabs dout[RESIDENT_SLOTS];
  KeyTile streamed[SLOTS];
  Step steps[SLOTS];
  RingBarriers<RESIDENT_SLOTS> resident_barriers;
  RingBarriers<SLOTS> stream_barriers;
  WorkQueue queue;

  DEVICE void init() {
    resident_barriers.init();
    stream_barriers.init();
  }

  DEVICE Slab& out(int slot) { return reinterpret_cast<Slab&>(streamed[slot]); }
};

struct Tensors {
  Ragged q, out, dout, k, v, dq;
};

DEVICE void load(Shared& shared, const Tensors& tensors, const Schedule& schedule, const Call& call) {
  Ring resident(shared.resident_barriers);
  Ring ring(shared.stream_barriers);
  claim_items<QUERIES>(shared.queue, schedule, call, [&](const Work& work, Walk<QUERIES>& walk) {
    if (RESIDENT_SLOTS == 1 && elected()) {
      work.prefetch_rows(tensors.q, schedule);
      work.prefetch_rows(tensors.dout, schedule);
    }
    for (int slab = 0; slab < WARPGROUPS; ++slab) {
      const int slot = ring.next_empty();
      if (elected()) {
        ring.full(slot).arrive_expecting(sizeof(Slab));
        tensors.out.load(shared.out(slot), work.rows_of(4 * slab, schedule), ring.full(slot));
      }
    }
    const int place = resident.next_empty();
    if (elected()) {
      resident.full(place).arrive_expecting(2 * sizeof(Slabs));
      work.load_rows(shared.dout[place], tensors.dout, schedule, resident.full(place));
      work.load_rows(shared.q[place], tensors.q, schedule, resident.full(place));
    }
    for (int left = work.steps; left > 0; --left) {
      const Step step = walk.next(work, schedule, call);
      auto stream = [&](const Ragged& tensor) {
        const int slot = ring.next_empty();
        if (elected()) {
          shared.steps[slot] = step;
          ring.full(slot).arrive_expecting(sizeof(KeyTile));
          tensor.load(shared.streamed[slot], work.columns_from(step.column, step.head), ring.full(slot));
        }
      };
      // V is released first, so with as few as three slots each load has a whole step to land.
      stream(tensors.v);
      stream(tensors.k);
    }
  });
}

// sum(out * dout) over this thread's columns of its two rows.
DEVICE void add_row_dots(float (&dots)[2], WarpRows out, WarpRows dout) {
  UNROLL for (int block = 0; block < DIM / 16; ++block) {
    uint32_t left[4], right[4];
    load_matrices(left, out.lane_address(block));
    load_matrices(right, dout.lane_address(block));
    UNROLL for (int i = 0; i < 4; ++i) dots[i % 2] = add_dot_product(dots[i % 2], left[i], right[i]);
  }
}

DEVICE void compute(Shared& shared, int warp, const Ragged& dq, const Schedule& schedule, const Call& call) {
  Ring resident(shared.resident_barriers);
  Ring ring(shared.stream_barriers);
  const int warpgroup = warp / 4;
  const Turns turns(warpgroup);
  for_each_item(shared.queue, [&](const Work& work, int steps) {
    const Rows rows = work.rows_of(warp, schedule);
    const int64_t first_index = call.row_index(rows.batch, rows.head, rows.start + rows.first);
    float lse[2], dlse[2], dots[2] = {};
    UNROLL for (int half = 0; half < 2; ++half) {
      const bool exists = rows.first + row_in_warp(half) < rows.length;
      lse[half] = exists ? call.lse[first_index + row_in_warp(half)] : -INFINITY;
      dlse[half] = exists && call.dlse ? call.dlse[first_index + row_in_warp(half)] : 0.f;
    }

    const int place = resident.next_full();
    for (int slab = 0; slab < WARPGROUPS; ++slab) {
      const int slot = ring.next_full();
      if (slab == warpgroup) {
        add_row_dots(dots, shared.out(slot).warp_rows(warp % 4), shared.dout[place][slab].warp_rows(warp % 4));
      }
      ring.release_after_loads(slot);
    }
    const Slab &q = shared.q[place][warpgroup], &dout = shared.dout[place][warpgroup];

    QueryStatistics statistics[2];
    UNROLL for (int half = 0; half < 2; ++half) {
      statistics[half] = QueryStatistics::of(lse[half], dlse[half], row_sum(dots[half]));
      if (rows.first + row_in_warp(half) < rows.length && lane_index() % 4 == 0) {
        statistics[half].save(call, first_index + row_in_warp(half));
      }
    }

    Fragment<DIM> sum;
    sum.clear();
#if DS_TUNE & 2
    Packed<STEP> ds;
    int last_k;
    auto step = [&](bool first) {
      const int v_slot = ring.next_full();
      const Scores<QUERIES> rules{work, shared.steps[v_slot], warp, schedule, call};
      const ElementMask kept = rules.kept();
      Fragment<STEP> scores, dp;
      const int k_slot = ring.next_full();
      turns.take();
      if (!first) start_accumulating(sum, ds, shared.streamed[last_k]);
      start_product(scores, q, shared.streamed[k_slot]);
      start_product(dp, dout, shared.streamed[v_slot]);
      turns.pass();
      finish<1>(scores, sum);
      if (!first) ring.release(last_k);
      recompute_weights(scores, rules, kept, [&](int i) { return statistics[half_of(i)].lse_log2; });
      finish<0>(dp);
      ring.release(v_slot);
      ds = score_gradient(scores, dp, kept, call, [&](int i) { return statistics[half_of(i)].delta; });
      last_k = k_slot;
    };
    step(true);
    for (int left = steps - 1; left > 0; --left) step(false);
    start_accumulating(sum, ds, shared.streamed[last_k]);
    finish<0>(sum);
    ring.release(last_k);
#else
    for (int left = steps; left > 0; --left) {
      const int v_slot = ring.next_full();
      const Scores<QUERIES> rules{work, shared.steps[v_slot], warp, schedule, call};
      if (uniform(rules.step.hidden_from_warpgroup(warp))) {
        ring.release(v_slot);
        ring.release(ring.next_full());
        turns.skip();
        if (!(DS_TUNE & 8)) turns.skip();
        continue;
      }
      const ElementMask kept = rules.kept();
      Fragment<STEP> scores, dp;
      int k_slot;
      if constexpr (SLOTS > 3) {
        k_slot = ring.next_full();
        turns.take();
        start_product(scores, q, shared.streamed[k_slot]);
        start_product(dp, dout, shared.streamed[v_slot]);
        turns.pass();
        finish<1>(scores);
      } else {
        turns.take();
        start_product(dp, dout, shared.streamed[v_slot]);
        k_slot = ring.next_full();
        start_product(scores, q, shared.streamed[k_slot]);
        turns.pass();
        finish<1>(dp);
        ring.release(v_slot);
        finish<0>(scores);
      }
      recompute_weights(scores, rules, kept, [&](int i) { return statistics[half_of(i)].lse_log2; });
      if constexpr (SLOTS > 3) {
        scores.pin();
        finish<0>(dp);
        ring.release(v_slot);
      }
      auto ds = score_gradient(scores, dp, kept, call, [&](int i) { return statistics[half_of(i)].delta; });
      if (!(DS_TUNE & 8)) turns.take();
      start_accumulating(sum, ds, shared.streamed[k_slot]);
      if (!(DS_TUNE & 8)) turns.pass();
      finish<0>(sum);
      ring.release(k_slot);
    }
#endif

    sum.scale(call.scale);
    dq.store(sum, q.warp_rows(warp % 4), work.rows_of(warp, schedule));
    wait_until_stores_are_read();
    resident.release(place);
  });
}

extern "C" __global__ void __launch_bounds__(THREADS, 1)
    ds_attn_backward_queries(const __grid_constant__ Tensors tensors, const __grid_constant__ Schedule schedule,
                             const __grid_constant__ Call call) {
  specialise_warps<Shared>([&](Shared& shared) { load(shared, tensors, schedule, call); },
                           [&](Shared& shared, int warp) { compute(shared, warp, tensors.dq, schedule, call); });
}
