// out = softmax(Q K^T) V. Queries are resident; K and V stream past through one ring.
#include "attention/scheduler.cuh"
#include "attention/scores.cuh"
#include "attention/softmax.cuh"
#include "tile/mma.cuh"
#include "tile/turns.cuh"

using KeyTile = SharedTile<STEP>;
using Slabs = Slab[WARPGROUPS];

// Wide heads leave no room to stage the output, which then goes out through Q's place.
constexpr bool STAGED = DIM <= 128;
constexpr int Q_SLOTS = DIM == 64 || (DS_TUNE & 4) ? 2 : 1;
constexpr int KV_SLOTS = at_most((TILE_BYTES - (Q_SLOTS + STAGED) * sizeof(Slabs)) / sizeof(KeyTile), 8);

struct Shared {
  Slabs q[Q_SLOTS + STAGED];  // the last one stages the output
  KeyTile kv[KV_SLOTS];
  Step steps[KV_SLOTS];
  RingBarriers<Q_SLOTS> q_barriers;
  RingBarriers<KV_SLOTS> kv_barriers;
  WorkQueue queue;

  DEVICE void init() {
    q_barriers.init();
    kv_barriers.init();
  }
};

struct Tensors {
  Ragged q, k, v, out;
};

DEVICE void load(Shared& shared, const Tensors& tensors, const Schedule& schedule, const Call& call) {
  Ring q_ring(shared.q_barriers);
  Ring kv_ring(shared.kv_barriers);
  claim_items<QUERIES>(shared.queue, schedule, call, [&](const Work& work, Walk<QUERIES>& walk) {
    auto stream = [&](const Ragged& tensor, Step step) {
      const int slot = kv_ring.next_empty();
      if (elected()) {
        shared.steps[slot] = step;
        kv_ring.full(slot).arrive_expecting(sizeof(KeyTile));
        tensor.load(shared.kv[slot], work.columns_from(step.column, work.column_head), kv_ring.full(slot));
      }
    };

    if (Q_SLOTS == 1 && elected()) work.prefetch_rows(tensors.q, schedule);
    Step step = walk.next(work, schedule, call);
    stream(tensors.k, step);
    const int slot = q_ring.next_empty();
    if (elected()) {
      q_ring.full(slot).arrive_expecting(sizeof(Slabs));
      work.load_rows(shared.q[slot], tensors.q, schedule, q_ring.full(slot));
    }
    // K runs one step ahead of V, as they are used.
    for (int left = work.steps - 1; left > 0; --left) {
      const int previous = step.column;
      step = walk.next(work, schedule, call);
      stream(tensors.k, step);
      stream(tensors.v, {previous});
    }
    stream(tensors.v, step);
  });
}

DEVICE void compute(Shared& shared, int warp, const Ragged& out, const Schedule& schedule, const Call& call) {
  Ring q_ring(shared.q_barriers);
  Ring kv_ring(shared.kv_barriers);
  const Turns turns(warp / 4);
  for_each_item(shared.queue, [&](const Work& work, int steps) {
    const int q_slot = q_ring.next_full();
    const Slab& q = shared.q[q_slot][warp / 4];

    Softmax softmax;
    Fragment<DIM> sum;
    Packed<STEP> weights;
    auto weigh = [&](Fragment<STEP>& scores, Step step) {
      const Scores<QUERIES> rules{work, step, warp, schedule, call};
      rules.cap_and_mask(scores);
      const auto bias = rules.bias();
      UNROLL for (int i = 0; i < scores.SIZE; ++i) scores[i] = bias.added_to(scores[i], i);
      softmax.weigh(scores, call.unit_log2);
      if (DROPOUT) scores.keep(rules.kept(), 0.f);
    };

    {
      Fragment<STEP> scores;
      const int k_slot = kv_ring.next_full();
      if (DS_TUNE & 2) turns.take();
      start_product(scores, q, shared.kv[k_slot]);
      if (DS_TUNE & 2) turns.pass();
      const Step step = shared.steps[k_slot];
      finish<0>(scores);
      kv_ring.release(k_slot);
      weigh(scores, step);
      weights = scores.packed();
      sum.clear();
    }
    // This step's softmax runs under the previous step's product with V.
    int slot = kv_ring.next_full();
    for (int left = steps - 1; left > 0; --left) {
      Fragment<STEP> scores;
      turns.take();
      start_product(scores, q, shared.kv[slot]);
      const Step step = shared.steps[slot];
      const int v_slot = kv_ring.next_full();
      start_accumulating(sum, weights, shared.kv[v_slot]);
      turns.pass();
      finish<1>(scores);
      kv_ring.release(slot);
      weigh(scores, step);
      finish<0>(sum);
      kv_ring.release(v_slot);
      weights = scores.packed();
      softmax.rescale(sum);
      slot = kv_ring.next_full();  // the next K, or the last V
    }
    if (STAGED) q_ring.release(q_slot);
    if (DS_TUNE & 8) turns.take();
    start_accumulating(sum, weights, shared.kv[slot]);
    if (DS_TUNE & 8) turns.pass();

    const Rows rows = work.rows_of(warp, schedule);
    const float sink = call.sinks ? call.sinks[rows.head] : -INFINITY;
    const Softmax::Result results[2] = {softmax.finish(0, sink), softmax.finish(1, sink)};
    finish<0>(sum);
    kv_ring.release(slot);
    sum.scale_rows(results[0].factor * call.keep_scale, results[1].factor * call.keep_scale);
    out.store(sum, shared.q[STAGED ? Q_SLOTS : q_slot][warp / 4].warp_rows(warp % 4), rows);
    float* lse = call.lse + call.row_index(rows.batch, rows.head, rows.start + rows.first);
    UNROLL for (int half = 0; half < 2; ++half) {
      const int row = row_in_warp(half);
      if (rows.first + row < rows.length && lane_index() % 4 == 0) lse[row] = results[half].lse;
    }
    if (!STAGED) {
      wait_until_stores_are_read();
      q_ring.release(q_slot);
    }
  });
}

extern "C" __global__ void __launch_bounds__(THREADS, 1)
    ds_attn_forward(const __grid_constant__ Tensors tensors, const __grid_constant__ Schedule schedule,
                    const __grid_constant__ Call call) {
  specialise_warps<Shared>([&](Shared& shared) { load(shared, tensors, schedule, call); },
                           [&](Shared& shared, int warp) { compute(shared, warp, tensors.out, schedule, call); });
}
