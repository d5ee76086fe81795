// The online softmax of a thread's two rows, in base 2.
#pragma once
#include "tile/fragment.cuh"

class Softmax {
  // The base follows a row's maximum only when that is this far above it. Weights then stay below
  // 2^8, which fp16 holds, and the output is seldom rescaled after the first step.
  static constexpr float SLACK = 8.f;

  float base[2] = {-3e38f, -3e38f};  // finite, so that a hidden score minus the base is never NaN
  float sum[2] = {0.f, 0.f};         // over this thread's columns only
  float correction[2];
  bool moved;

 public:
  // Turns scores into weights. `unit` is positive and takes a score to a logit.
  DEVICE void weigh(Fragment<STEP>& scores, float unit) {
    // Two chains a row, to halve their latency.
    float top[4] = {scores[0], scores[1], scores[2], scores[3]};
    UNROLL for (int i = 4; i < scores.SIZE; ++i) top[i % 4] = fmaxf(top[i % 4], scores[i]);
    const float logit[2] = {fmaxf(top[0], top[1]) * unit, fmaxf(top[2], top[3]) * unit};

    moved = __any_sync(ALL_LANES, logit[0] > base[0] + SLACK || logit[1] > base[1] + SLACK);
    if (moved) {
      UNROLL for (int half = 0; half < 2; ++half) {
        const float raised = fmaxf(base[half], row_max(logit[half]));
        correction[half] = fast_exp2(base[half] - raised);
        sum[half] *= correction[half];
        base[half] = raised;
      }
    }
    UNROLL for (int i = 0; i < scores.SIZE; ++i) {
      scores[i] = fast_exp2(fmaf(scores[i], unit, -base[half_of(i)]));
      sum[half_of(i)] += scores[i];
    }
  }

  // Brings the output of the steps before the last `weigh` to its base.
  DEVICE void rescale(Fragment<DIM>& out) const {
    if (moved) out.scale_rows(correction[0], correction[1]);
  }

  struct Result {
    float factor;  // for the output
    float lse;
  };

  DEVICE Result finish(int half, float sink) const {
    const float seen = row_sum(sum[half]);
    const float top = fmaxf(base[half], sink * LOG2_E);
    const float share = fast_exp2(base[half] - top);
    const float total = seen * share + fast_exp2(sink * LOG2_E - top);
    const Result result = {share * fast_reciprocal(total), (top + fast_log2(total)) * LN_2};
    return {seen == 0.f ? 0.f : result.factor, seen == 0.f ? -INFINITY : result.lse};
  }
};
