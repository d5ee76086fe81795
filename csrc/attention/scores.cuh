// Everything between q . k and the exponential: softcap, ALiBi, the mask, and dropout's draws.
// All kernels go through this class, so a new score change or mask is written once, here.
#pragma once
#include "attention/mask.cuh"

// MurmurHash3's finaliser. backends/interface.py defines the dropout mask that is built from it.
DEVICE uint32_t mix(uint32_t x) {
  x = (x ^ x >> 16) * 0x85ebca6bu;
  x = (x ^ x >> 13) * 0xc2b2ae35u;
  return x ^ x >> 16;
}

// One warp's view of one step.
template <RowsAre ROWS>
struct Scores {
  const Work& work;
  const Step step;
  const int warp;
  const Schedule& schedule;
  const Call& call;

  // Afterwards a hidden score is -inf, and a logit is (score + bias) * call.unit_log2.
  DEVICE void cap_and_mask(Fragment<STEP>& scores) const {
    if constexpr (SOFTCAP) {
      UNROLL for (int i = 0; i < scores.SIZE; ++i) scores[i] = fast_tanh(scores[i] * call.tanh_scale);
    }
    if (step.needs_mask(warp)) {
      const Band band(work.tile, rows().first, schedule);
      scores.keep(band.visible(step.column, step.blocks_of(warp)), -INFINITY);
    }
  }

  struct Bias {
    float slope, distance;  // the distance of the thread's first element from the diagonal

    DEVICE float added_to(float score, int i) const {
      if constexpr (!ALIBI) return score;
      const int offset = place_of(i) / 2 * 8 + i % 2 - 8 * half_of(i);
      return fmaf(slope, fabsf(distance + offset), score);
    }
  };

  DEVICE Bias bias() const {
    if constexpr (!ALIBI) return {};
    const float slope = call.slopes[int64_t(work.tile.document) * call.slopes_stride + query_head()];
    const int distance = step.column + column_at(0) - (rows().first + row_in_warp(0) + work.tile.diagonal);
    return {__fdividef(-LOG2_E * slope, call.unit_log2), float(distance)};
  }

  // The probabilities that dropout keeps.
  DEVICE ElementMask kept() const {
    if constexpr (!DROPOUT) return {~0u, ~0u};
    const uint64_t seed = *call.seed;
    const uint32_t stream = uint32_t(work.tile.batch) * call.heads + query_head();
    const uint32_t query_base = mix(uint32_t(seed) + stream), key_base = mix(uint32_t(seed >> 32) + stream);
    const uint32_t first_row = (ROWS == QUERIES ? query_base : key_base) + work.tile.row_start + rows().first;
    const uint32_t first_column =
        (ROWS == QUERIES ? key_base : query_base) + work.tile.column_start + step.column;
    const uint32_t row_keys[2] = {mix(first_row + row_in_warp(0)), mix(first_row + row_in_warp(1))};
    ElementMask mask = {};
    // Unrolled in full, this loop would spill the accumulators.
#pragma unroll 2
    for (int place = 0; place < STEP / 4; ++place) {
      const uint32_t column_key = mix(first_column + column_at(place));
      UNROLL for (int half = 0; half < 2; ++half) {
        mask.places[half] |= uint32_t(mix(row_keys[half] + column_key) >= call.drop_below) << place;
      }
    }
    return mask;
  }

 private:
  DEVICE Rows rows() const { return work.rows_of(warp, schedule); }
  DEVICE int query_head() const { return ROWS == QUERIES ? rows().head : step.head; }
};
