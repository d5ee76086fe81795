// dQ = dS K, without atomics. Q and dO are resident; K and V stream past through one ring.
// It runs before the dK/dV kernel, for which it saves each query's statistics.
#include "attention/gradient.cuh"
#include "attention/key_stream.cuh"
#include "attention/roles.cuh"
#include "tile/mma.cuh"
#include "tile/turns.cuh"

constexpr int Q_SLOTS = DIM == 64 ? 2 : 1;
constexpr int SLOTS = ring_slots(2 * Q_SLOTS);
static_assert(STEP >= SLAB_ROWS, "the forward output passes through the ring");

// It is fastest to start S before dP, and the first step before the statistics. But a short ring
// cannot hold the tiles for that long.
constexpr bool SHORT_RING = SLOTS < WARPGROUPS + 2;

struct Shared {
  Slabs q[Q_SLOTS + STAGED];  // the last one stages dQ
  Slabs dout[Q_SLOTS];
  KeyStream<SLOTS> stream;
  RingBarriers<Q_SLOTS> q_barriers;
  WorkQueue queue;

  DEVICE void init() {
    q_barriers.init();
    stream.barriers.init();
  }

  DEVICE Slab& out(int slot) { return reinterpret_cast<Slab&>(stream.tiles[slot]); }
};

struct Tensors {
  Ragged q, out, dout, k, v, dq;
};

DEVICE void load(Shared& shared, const Tensors& tensors, const Schedule& schedule, const Call& call) {
  Ring q_ring(shared.q_barriers);
  Ring ring(shared.stream.barriers);
  claim_items<QUERIES>(shared.queue, schedule, call, [&](const Work& work, Walk<QUERIES>& walk) {
    if (Q_SLOTS == 1 && elected()) {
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
    const int q_slot = q_ring.next_empty();
    if (elected()) {
      q_ring.full(q_slot).arrive_expecting(2 * sizeof(Slabs));
      work.load_rows(shared.q[q_slot], tensors.q, schedule, q_ring.full(q_slot));
      work.load_rows(shared.dout[q_slot], tensors.dout, schedule, q_ring.full(q_slot));
    }
    for (int left = work.steps; left > 0; --left) {
      const Step step = walk.next(work, schedule);
      shared.stream.load(ring, SHORT_RING ? tensors.v : tensors.k, work, step);
      shared.stream.load(ring, SHORT_RING ? tensors.k : tensors.v, work, step);
    }
  });
}

// The statistics of a thread's two rows.
struct RowStatistics {
  int64_t first_index;
  int rows;
  float lse[2], dlse[2];
  QueryStatistics halves[2];

  // Starts the loads, which take long.
  DEVICE RowStatistics(Rows at, const Call& call)
      : first_index(call.row_index(at.batch, at.head, at.start + at.first)), rows(at.length - at.first) {
    UNROLL for (int half = 0; half < 2; ++half) {
      const int row = row_in_warp(half);
      lse[half] = row < rows ? call.lse[first_index + row] : -INFINITY;
      dlse[half] = row < rows && call.dlse ? call.dlse[first_index + row] : 0.f;
    }
  }

  DEVICE void compute_and_save(WarpRows out, WarpRows dout, const Call& call) {
    float dots[2] = {};
    UNROLL for (int block = 0; block < DIM / 16; ++block) {
      uint32_t left[4], right[4];
      load_matrices(left, out.lane_address(block));
      load_matrices(right, dout.lane_address(block));
      UNROLL for (int i = 0; i < 4; ++i) dots[i % 2] = add_dot_product(dots[i % 2], left[i], right[i]);
    }
    UNROLL for (int half = 0; half < 2; ++half) {
      const int row = row_in_warp(half);
      halves[half] = QueryStatistics::of(lse[half], dlse[half], row_sum(dots[half]));
      if (row < rows && lane_index() % 4 == 0) halves[half].save(call, first_index + row);
    }
  }

  DEVICE const QueryStatistics& operator[](int i) const { return halves[half_of(i)]; }
};

DEVICE void compute(Shared& shared, int warp, const Tensors& tensors, const Schedule& schedule,
                    const Call& call) {
  Ring q_ring(shared.q_barriers);
  Ring ring(shared.stream.barriers);
  const int warpgroup = warp / 4;
  const Turns turns(warpgroup);
  const KeyTile* tiles = shared.stream.tiles;
  for_each_item(shared.queue, [&](const Work& work, int steps) {
    RowStatistics statistics(work.rows_of(warp, schedule), call);
    const int q_slot = q_ring.next_full();
    const Slab &q = shared.q[q_slot][warpgroup], &dout = shared.dout[q_slot][warpgroup];
    // The ring first brings a slab of the forward output for each warpgroup.
    Ring out_ring = ring;
    ring.position += WARPGROUPS;
    auto complete_statistics = [&] {
      for (int slab = 0; slab < warpgroup; ++slab) out_ring.release(out_ring.next_full());
      const int slot = out_ring.next_full();
      statistics.compute_and_save(shared.out(slot).warp_rows(warp % 4), dout.warp_rows(warp % 4), call);
      out_ring.release(slot);
      for (int slab = warpgroup + 1; slab < WARPGROUPS; ++slab) out_ring.release(out_ring.next_full());
    };
    if (SHORT_RING) complete_statistics();

    Fragment<DIM> sum;
    Packed<STEP> ds;
    int k_slot = 0;
    // A turn holds the previous step's dS K and this step's two products.
    auto take_step = [&](bool first) {
      const int last_k_slot = k_slot, slot = ring.next_full();
      const Scores<QUERIES> rules{work, shared.stream.steps[slot], warp, schedule, call};
      const ElementMask kept = rules.kept();
      Fragment<STEP> scores, dp;
      turns.take();
      if (!first) start_accumulating(sum, ds, tiles[last_k_slot]);
      int v_slot;
      if constexpr (SHORT_RING) {
        start_product(dp, dout, tiles[v_slot = slot]);
        if (!first) {
          finish<1>(sum);
          ring.release(last_k_slot);
        }
        start_product(scores, q, tiles[k_slot = ring.next_full()]);
        turns.pass();
        finish<1>(dp);
        ring.release(v_slot);
        finish<0>(scores);
      } else {
        start_product(scores, q, tiles[k_slot = slot]);
        start_product(dp, dout, tiles[v_slot = ring.next_full()]);
        turns.pass();
        if (first) complete_statistics();
        finish<1>(scores);
        if (!first) ring.release(last_k_slot);
      }
      rules.cap_and_mask(scores);
      const Derivative derivative(rules, kept);
      UNROLL for (int i = 0; i < scores.SIZE; ++i) derivative.recompute(scores[i], i, statistics[i].lse_log2);
      if (!SHORT_RING) {
        finish<0>(dp);
        ring.release(v_slot);
      }
      ds = ds.of([&](int i) { return derivative.score_gradient(scores[i], dp[i], i, statistics[i].delta); });
    };
    take_step(true);
    sum.clear();
    for (int left = steps - 1; left > 0; --left) take_step(false);
    if (STAGED) q_ring.release(q_slot);

    const Rows rows = work.rows_of(warp, schedule);
    start_accumulating(sum, ds, tiles[k_slot]);
    finish<0>(sum);
    ring.release(k_slot);
    sum.scale(call.scale);
    store_query_rows(tensors.dq, sum, rows, shared.q, q_ring, q_slot, warp);
  });
}

SPECIALISED_KERNEL(ds_attn_backward_queries)
