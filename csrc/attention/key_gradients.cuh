// A warpgroup's sums dV = P^T dO and dK = dS^T Q over 64 keys, for heads up to 128 wide. Scores are
// computed transposed, so that P and dS feed the sums from registers.
#pragma once
#include "attention/gradient.cuh"
#include "attention/query_stream.cuh"
#include "tile/mma.cuh"

struct KeyGradients {
  Fragment<DIM> dk, dv;
  Packed<STEP> weights, ds;

  DEVICE KeyGradients() {
    dk.clear();
    dv.clear();
  }

  // Computes `weights` and `ds` from masked scores and from dP, whose product may still be running.
  // `meanwhile()` runs before the wait for it.
  template <typename Meanwhile>
  DEVICE void differentiate(Fragment<STEP>& scores, Fragment<STEP>& dp, const Derivative<KEYS>& derivative,
                            const ColumnValues::OfThread& lse_log2, const ColumnValues& deltas,
                            Meanwhile meanwhile) {
    if constexpr (SOFTCAP || DROPOUT) {
      // Here the weights differ from the factors of dS, and there are registers for only a few of both.
      meanwhile();
      finish<0>(dp);
      const auto delta = deltas.read();
      UNROLL for (int i = 0; i < scores.SIZE; i += 2) {
        const int j = i + 1;
        weights.pairs[i / 2] = pack_pair(derivative.recompute(scores[i], i, lse_log2(i)),
                                         derivative.recompute(scores[j], j, lse_log2(j)));
        ds.pairs[i / 2] = pack_pair(derivative.score_gradient(scores[i], dp[i], i, delta(i)),
                                    derivative.score_gradient(scores[j], dp[j], j, delta(j)));
      }
    } else {
      UNROLL for (int i = 0; i < scores.SIZE; ++i) derivative.recompute(scores[i], i, lse_log2(i));
      const auto delta = deltas.read();
      meanwhile();
      finish<0>(dp);
      weights = scores.packed();
      ds = ds.of([&](int i) { return derivative.score_gradient(scores[i], dp[i], i, delta(i)); });
    }
  }

  // Starts two products.
  DEVICE void start_sums(const QueryTiles& queries) {
    start_accumulating(dv, weights, queries.dout);
    start_accumulating(dk, ds, queries.q);
  }

  DEVICE void store(const Tensors& tensors, WarpRows staging, Rows rows, const Call& call) {
    if (DROPOUT) dv.scale(call.keep_scale);
    tensors.dv.store(dv, staging, rows);
    dk.scale(call.scale);
    tensors.dk.store(dk, staging, rows);
  }
};
