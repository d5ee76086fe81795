// dV = P^T dO and dK = dS^T Q, for heads up to 128 wide. Each warpgroup owns 64 keys. Scores are computed
// transposed, so that P and dS feed the next products from registers.
//
// If FUSED, it also adds dS K to the sum of dQ. That product needs every warpgroup's dS, so it runs one
// step late: the warpgroups then never wait for each other, and one's exponentials run under the
// other's products.
#include "attention/dq_sum.cuh"
#include "attention/gradient.cuh"
#include "attention/query_stream.cuh"
#include "tile/mma.cuh"
#include "tile/turns.cuh"

using Staging = SharedTile<WARP_ROWS, 128>;  // a warp's rows of dK or dV, or of a panel of dQ in fp32
using GradientTiles = SharedTile<SLAB_ROWS, STEP>[WARPGROUPS];

constexpr int KV_SLOTS = DIM == 64 ? 2 : 1;
constexpr int DS_SLOTS = !FUSED ? 1 : DIM == 64 && STEP == 64 ? 3 : 2;
constexpr int PIECES = PANELS * STEP / 64;
constexpr int SLOTS = STEP == 128 ? (FUSED ? 2 : 3) : DIM == 64 || !FUSED ? 4 : 3;

struct Shared {
  static constexpr int KEY_SLABS = WARPGROUPS;
  KeyTiles<KEY_SLABS, KV_SLOTS> keys;
  QueryTiles<SLOTS> queries;
  Staging staging[WARPS];
#if DS_FUSED
  GradientTiles ds[DS_SLOTS];
  RingBarriers<DS_SLOTS> ds_barriers;
#endif
  StreamState<KV_SLOTS, SLOTS> stream;
  WorkQueue queue;

  DEVICE void init() {
    stream.init();
#if DS_FUSED
    ds_barriers.init(WARPS, 4 * PIECES);
#endif
  }
};

#if DS_FUSED
// A warp's part in dQ. The panels of successive steps are dealt to the warpgroups in rotation.
class QueryGradient {
  Shared& shared;
  const int warp;
  Ring<DS_SLOTS> ring;
  int column, head;  // of the step published last

 public:
  DEVICE QueryGradient(Shared& shared, int warp) : shared(shared), warp(warp), ring(shared.ds_barriers) {}

  DEVICE void publish(const Packed<STEP>& ds) {
    const int slot = ring.next_empty();
    shared.ds[slot][warp / 4].warp_rows(warp % 4).write(ds);
    ring.publish(slot);
  }

  // The panel that this warpgroup owes for the step published last; PANELS or more if none.
  DEVICE int panel() const {
    return PIECES == WARPGROUPS ? warp / 4 : (warp / 4 + (ring.position - 1) * PIECES) % WARPGROUPS;
  }

  DEVICE uint32_t position() const { return ring.position - 1; }

  DEVICE void wait(uint32_t position) { ring.full(position % DS_SLOTS).wait(position / DS_SLOTS % 2); }

  DEVICE void start(Fragment<PANEL>& dq, uint32_t position, int panel, int kv_slot) {
    start_transposed_product(dq, shared.ds[position % DS_SLOTS], STEP == 128 ? panel : 0, shared.keys.k[kv_slot], STEP == 128 ? 0 : panel);
  }

  DEVICE void add(const Fragment<PANEL>& dq, uint32_t position, int panel, const Work& work, const Call& call) {
    ring.release(position % DS_SLOTS);
    add_to_dq_sum(dq, &shared.staging[warp], work.columns_from(column + (STEP == 128 ? warp : warp % 4) * WARP_ROWS, head), STEP == 128 ? 0 : panel, call);
  }

  DEVICE void remember(const Step& step) {
    column = step.column;
    head = step.head;
  }
};
#endif

DEVICE void compute(Shared& shared, int warp, const Tensors& tensors, const Schedule& schedule, const Call& call) {
  Ring kv_ring(shared.stream.kv_barriers);
  Ring ring(shared.stream.barriers);
  const Turns turns(warp / 4);
#if DS_FUSED
  QueryGradient query_gradient(shared, warp);
#endif
  for_each_item(shared.queue, [&](const Work& work, int steps) {
    const int kv_slot = kv_ring.next_full();
    const Slab &k = shared.keys.k[kv_slot][warp / 4], &v = shared.keys.v[kv_slot][warp / 4];
    Fragment<DIM> dk, dv;
    dk.clear();
    dv.clear();

    // 1: no turns; 2: no second turn; 4: dQ first; 16: publish before the products; 32: dQ in the middle; 64: dQ of this step
    auto take2 = [&] { if (!(DS_TUNE & 2)) turns.take(); };
    auto pass2 = [&] { if (!(DS_TUNE & 2)) turns.pass(); };
    for (int index = 0; index < steps; ++index) {
      const int slot = ring.next_full();
      if (!FUSED && uniform(shared.stream.steps[slot].hidden_from_warpgroup(warp))) {
        ring.release(slot);
        turns.skip();
        take2();
        pass2();
        continue;
      }
      const QueryTile &q = shared.queries.q[slot], &dout = shared.queries.dout[slot];
      const ElementMask kept = Scores<KEYS>{work, shared.stream.steps[slot], warp, schedule, call}.kept();
      Fragment<STEP> scores, dp;
      turns.take();
      start_product(scores, k, q);
      start_product(dp, v, dout);
      turns.pass();
      const Scores<KEYS> rules{work, shared.stream.steps[slot], warp, schedule, call};
      finish<1>(scores);
      auto weights = recompute_weights(scores, rules, kept, [&](int i) { return shared.stream.lse_log2[slot].of_element(i); });
      finish<0>(dp);
      auto ds = score_gradient(scores, dp, kept, call, [&](int i) { return shared.stream.delta[slot].of_element(i); });
#if DS_FUSED && (DS_TUNE & 64)
      query_gradient.publish(ds);
      query_gradient.remember(rules.step);
      const uint32_t position = query_gradient.position();
      Fragment<PANEL> dq;
      take2();
      start_accumulating(dv, weights, dout);
      if (!(DS_TUNE & 32)) start_accumulating(dk, ds, q);
      pass2();
      query_gradient.wait(position);
      query_gradient.start(dq, position, warp / 4, kv_slot);
      if (DS_TUNE & 32) start_accumulating(dk, ds, q);
      finish<(DS_TUNE & 32) ? 1 : 0>(dq);
      if (!(DS_TUNE & 32)) ring.release(slot);
      query_gradient.add(dq, position, warp / 4, work, call);
      finish<0>(dk, dv);
      if (DS_TUNE & 32) ring.release(slot);
#elif DS_FUSED
      const uint32_t position = query_gradient.position();
      const int panel = query_gradient.panel();
      const Step step = rules.step;
      if (DS_TUNE & 16) query_gradient.publish(ds);
      if (index > 0 && panel < PIECES) {
        Fragment<PANEL> dq;
        query_gradient.wait(position);
        take2();
        if (DS_TUNE & 4) query_gradient.start(dq, position, panel, kv_slot);
        start_accumulating(dv, weights, dout);
        if (DS_TUNE & 32) query_gradient.start(dq, position, panel, kv_slot);
        start_accumulating(dk, ds, q);
        if (!(DS_TUNE & 36)) query_gradient.start(dq, position, panel, kv_slot);
        pass2();
        if (!(DS_TUNE & 16)) query_gradient.publish(ds);
        if (!(DS_TUNE & 36)) {
          finish<1>(dk, dv);
          ring.release(slot);
        }
        finish<(DS_TUNE & 4) ? 2 : (DS_TUNE & 32) ? 1 : 0>(dq);
        query_gradient.add(dq, position, panel, work, call);
        if (DS_TUNE & 36) {
          finish<0>(dk, dv);
          ring.release(slot);
        }
      } else {
        take2();
        start_accumulating(dv, weights, dout);
        start_accumulating(dk, ds, q);
        pass2();
        if (!(DS_TUNE & 16)) query_gradient.publish(ds);
        finish<0>(dk, dv);
        ring.release(slot);
      }
      query_gradient.remember(step);
#else
      take2();
      start_accumulating(dv, weights, dout);
      start_accumulating(dk, ds, q);
      pass2();
      finish<0>(dk, dv);
      ring.release(slot);
#endif
    }
#if DS_FUSED && !(DS_TUNE & 64)
    if (const int panel = query_gradient.panel(); panel < PIECES) {
      query_gradient.wait(query_gradient.position());
      Fragment<PANEL> dq;
      query_gradient.start(dq, query_gradient.position(), panel, kv_slot);
      finish<0>(dq);
      query_gradient.add(dq, query_gradient.position(), panel, work, call);
    }
#endif
    kv_ring.release_after_loads(kv_slot);

    const Rows rows = work.rows_of(warp, schedule);
    if (DROPOUT) dv.scale(call.keep_scale);
    tensors.dv.store(dv, shared.staging[warp].warp_rows(0), rows);
    dk.scale(call.scale);
    tensors.dk.store(dk, shared.staging[warp].warp_rows(0), rows);
  });
}

extern "C" __global__ void __launch_bounds__(THREADS, 1)
    ds_attn_backward_keys(const __grid_constant__ Tensors tensors, const __grid_constant__ Schedule schedule,
                          const __grid_constant__ Call call) {
  specialise_warps<Shared>([&](Shared& shared) { load_query_stream(shared, tensors, schedule, call); },
                           [&](Shared& shared, int warp) { compute(shared, warp, tensors, schedule, call); });
}
