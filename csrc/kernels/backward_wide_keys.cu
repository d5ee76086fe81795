// dV = P^T dO and dK = dS^T Q, for heads wider than 128, where one warpgroup cannot hold both sums.
// Two share the same 64 keys: the first computes P and dV, and hands P to the second for dS and dK.
#include "attention/gradient.cuh"
#include "attention/query_stream.cuh"
#include "tile/mma.cuh"

static_assert(WARPGROUPS == 2 && STEP == SLAB_ROWS && !FUSED);

constexpr int SLOTS = DIM == 192 ? 3 : 2;

// A fragment on its way to the same thread of the other warpgroup.
struct Handover {
  float4 values[STEP / 8][128];

  DEVICE void write(const Fragment<STEP>& from) {
    UNROLL for (int i = 0; i < from.SIZE; i += 4) {
      values[i / 4][threadIdx.x % 128] = {from[i], from[i + 1], from[i + 2], from[i + 3]};
    }
  }

  DEVICE Fragment<STEP> read() const {
    Fragment<STEP> to;
    UNROLL for (int i = 0; i < to.SIZE; i += 4) {
      const float4 four = values[i / 4][threadIdx.x % 128];
      to[i] = four.x, to[i + 1] = four.y, to[i + 2] = four.z, to[i + 3] = four.w;
    }
    return to;
  }
};

struct Shared {
  static constexpr int KEY_SLABS = 1;
  KeyTiles<KEY_SLABS, 1> keys;
  QueryTiles<SLOTS> queries;
  Handover factors[2];
  RingBarriers<2> factor_barriers;
  StreamState<1, SLOTS> stream;
  WorkQueue queue;

  DEVICE void init() {
    stream.init();
    factor_barriers.init(4, 4);
  }
};

// What both warpgroups do. `gradient(product, rules, slot)` turns resident * streamed^T into the left
// operand of the sum, whose right operand is `summed`.
template <typename Gradient>
DEVICE void accumulate(Shared& shared, int warp, Slab& resident, const Slab* streamed, const Slab* summed,
                       const Ragged& result, float scale, const Schedule& schedule, const Call& call,
                       Gradient gradient) {
  Ring kv_ring(shared.stream.kv_barriers);
  Ring ring(shared.stream.barriers);
  for_each_item(shared.queue, [&](const Work& work, int steps) {
    kv_ring.next_full();
    Fragment<DIM> sum;
    sum.clear();
    for (int left = steps; left > 0; --left) {
      const int slot = ring.next_full();
      Fragment<STEP> product;
      start_product(product, resident, streamed[slot]);
      const Scores<KEYS> rules{work, shared.stream.steps[slot], warp, schedule, call};
      finish<0>(product);
      gradient(product, rules, slot, [&](Packed<STEP> left) { start_accumulating(sum, left, summed[slot]); });
      finish<0>(sum);
      ring.release(slot);
    }
    // Only this warp reads these rows of K or V, so its results can go out through them.
    sum.scale(scale);
    result.store(sum, resident.warp_rows(warp), work.rows_of(warp, schedule));
    wait_until_stores_are_read();
    kv_ring.release(0);
  });
}

DEVICE void compute(Shared& shared, int warp, const Tensors& tensors, const Schedule& schedule, const Call& call) {
  Ring handovers(shared.factor_barriers);
  const Slab *q = shared.queries.q, *dout = shared.queries.dout;
  if (warp < 4) {
    accumulate(shared, warp, shared.keys.k[0][0], q, dout, tensors.dv, call.keep_scale, schedule, call,
               [&](Fragment<STEP>& scores, const Scores<KEYS>& rules, int slot, auto start_sum) {
                 const ColumnValues& lse = shared.stream.lse_log2[slot];
                 start_sum(recompute_weights(scores, rules, rules.kept(), [&](int i) { return lse.of_element(i); }));
                 const int handover = handovers.next_empty();
                 shared.factors[handover].write(scores);
                 __syncwarp();
                 handovers.publish(handover);
               });
  } else {
    accumulate(shared, warp - 4, shared.keys.v[0][0], dout, q, tensors.dk, call.scale, schedule, call,
               [&](Fragment<STEP>& dp, const Scores<KEYS>& rules, int slot, auto start_sum) {
                 const ElementMask kept = rules.kept();
                 const ColumnValues& delta = shared.stream.delta[slot];
                 const int handover = handovers.next_full();
                 const Fragment<STEP> factors = shared.factors[handover].read();
                 start_sum(score_gradient(factors, dp, kept, call, [&](int i) { return delta.of_element(i); }));
                 handovers.release(handover);
               });
  }
}

extern "C" __global__ void __launch_bounds__(THREADS, 1)
    ds_attn_backward_wide_keys(const __grid_constant__ Tensors tensors, const __grid_constant__ Schedule schedule,
                               const __grid_constant__ Call call) {
  specialise_warps<Shared>([&](Shared& shared) { load_query_stream(shared, tensors, schedule, call); },
                           [&](Shared& shared, int warp) { compute(shared, warp, tensors, schedule, call); });
}
