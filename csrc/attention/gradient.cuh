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

// One step's arithmetic, for a fragment's element i.
template <RowsAre ROWS>
struct Derivative {
  const Call& call;
  const typename Scores<ROWS>::Bias bias;
  const ElementMask kept;

  DEVICE Derivative(const Scores<ROWS>& rules, ElementMask kept)
      : call(rules.call), bias(rules.bias()), kept(kept) {}

  // Turns a capped and masked score into the factor of dS: P, times the cap's derivative.
  // Returns the weight that multiplied V.
  DEVICE float recompute(float& score, int i, float lse_log2) const {
    const float probability = fast_exp2(fmaf(bias.added_to(score, i), call.unit_log2, -lse_log2));
    // Saturation makes the derivative 0 for a hidden score.
    score = SOFTCAP ? probability * __saturatef(1.f - score * score) : probability;
    return kept[i] ? probability : 0.f;
  }

  // dS, not yet multiplied by the scale.
  DEVICE float score_gradient(float factor, float dp, int i, float delta) const {
    if (DROPOUT) dp = kept[i] ? dp * call.keep_scale : 0.f;
    return factor * (dp - delta);
  }
};
