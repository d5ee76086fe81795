// The elementwise part of the backward pass: with P = exp(logit - lse), dS = P * (dP - delta).
#pragma once
#include "attention/scores.cuh"

// What the backward pass needs to know of a query.
struct QueryStatistics {
  float lse_log2, delta;

  // `dot` is sum(out * dout). A row that saw nothing ignores its gradients, which may be NaN.
  DEVICE static QueryStatistics of(float lse, float dlse, float dot) {
    if (lse == -INFINITY) return {INFINITY, 0.f};
    return {lse * LOG2_E, dot - dlse};
  }

  DEVICE void save(const Call& call, int64_t row_index) const {
    call.lse_log2[row_index] = lse_log2;
    call.delta[row_index] = delta;
  }
};

// Turns raw scores into the factors of dS (P, times the cap's derivative), and returns the weights that
// multiplied V. `lse_log2(i)` gives the value for element i.
template <RowsAre ROWS, typename PerElement>
DEVICE Packed<STEP> recompute_weights(Fragment<STEP>& scores, const Scores<ROWS>& rules, ElementMask kept,
                                      PerElement lse_log2) {
  rules.cap_and_mask(scores);
  const auto bias = rules.bias();
  Fragment<STEP> weights;
  UNROLL for (int i = 0; i < scores.SIZE; ++i) {
    const float probability = fast_exp2(fmaf(bias.added_to(scores[i], i), rules.call.unit_log2, -lse_log2(i)));
    weights[i] = kept[i] ? probability : 0.f;
    scores[i] = probability * rules.cap_slope(scores[i]);
  }
  return weights.packed();
}

// dS, not yet multiplied by the scale.
template <typename PerElement>
DEVICE Packed<STEP> score_gradient(const Fragment<STEP>& factors, Fragment<STEP>& dp, ElementMask kept,
                                   const Call& call, PerElement delta) {
  UNROLL for (int i = 0; i < dp.SIZE; ++i) {
    if (DROPOUT) dp[i] = kept[i] ? dp[i] * call.keep_scale : 0.f;
    dp[i] = factors[i] * (dp[i] - delta(i));
  }
  return dp.packed();
}
