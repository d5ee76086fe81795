// The loading warp's side of the schedule: it claims work items and walks the visible steps of each.
#pragma once
#include "attention/mask.cuh"

// The steps of one item, last column first unless it walks `up`: items of one document then read the same
// columns at about the same time, and find them in L2. If rows are keys, each step is taken for each of
// the unit's heads.
template <RowsAre ROWS>
class Walk {
  int first;  // column, or index into the listed steps
  int count;
  int index;
  int member = 0;
  int stride = STEP;

 public:
  DEVICE Walk(const Tile& tile, int range_index, bool up, const Schedule& schedule) {
    if constexpr (LAYOUT) {
      const ListRange range = schedule.ranges[range_index];
      first = range.first;
      count = range.count;
      index = count - 1;
    } else {
      first = max(tile.begin + tile.diagonal - schedule.before, 0);
      const int end = min(tile.end + tile.diagonal + schedule.after, tile.columns);
      count = max((end - first + STEP - 1) / STEP, 1);
      index = count - 1;
      // Under a window, neighbouring items end at different columns; a rotation brings them in step.
      if (ROWS == KEYS && end < tile.columns) {
        index -= uint32_t(first / STEP + index) % count;
      } else if (up) {
        first += index * STEP;
        stride = -STEP;
      }
    }
  }

  // An item that sees nothing takes one hidden step, so that its zeros are written like any result.
  DEVICE int steps(const Schedule& schedule) const {
    return LAYOUT ? max(count, 1) : ROWS == KEYS ? count * schedule.members.value : count;
  }

  DEVICE Step next(const Work& work, const Schedule& schedule) {
    Step step;
    if constexpr (LAYOUT) {
      const ListedStep past_the_end = {work.tile.columns};
      const ListedStep listed = count ? schedule.listed_steps[first + index--] : past_the_end;
      step = {listed.column, work.column_head + listed.member, listed.blocks};
    } else {
      step = {first + index * stride, work.column_head + member};
      if (ROWS == QUERIES) {
        --index;
      } else if (++member == schedule.members.value) {
        member = 0;
        index = (index ? index : count) - 1;
      }
    }
    // Lane w answers for computing warp w.
    const int warp = lane_index() % 16;
    const Band band(work.tile, work.rows_of(warp, schedule).first, schedule);
    const uint32_t blocks = step.blocks_of(warp);
    step.warps = __ballot_sync(ALL_LANES, lane_index() < 16 ? band.touches(step.column) && blocks != 0
                                                            : band.covers(step.column) && blocks == 0xf);
    return step;
  }
};

// Runs `load(work, walk)` in the loading warp for each item that the block claims.
template <RowsAre ROWS, typename Load>
DEVICE void claim_items(WorkQueue& queue, const Schedule& schedule, const Call& call, Load load) {
  Ring ring(queue.barriers);
  while (true) {
    // Claiming late keeps the blocks balanced.
    const uint32_t number = claim(call.claimed, schedule.last_claim);
    if (number >= schedule.items) break;
    const auto [tile_index, unit] = schedule.item(number);
    const int query_head = ROWS == KEYS ? unit * schedule.members.value : unit << schedule.stack_log2;
    const int key_head = call.group.quotient(query_head);
    const int row_head = ROWS == KEYS ? key_head : query_head;
    const int column_head = ROWS == KEYS ? query_head : key_head;
    const bool up = FUSED && schedule.walks_up && schedule.walks_up[schedule.section_units.quotient(number)];

    const int slot = ring.next_empty();
    Work& work = queue.items[slot];
    if (elected()) work = Work{schedule.tiles[tile_index], row_head, column_head, unit};
    __syncwarp();
    if constexpr (FUSED) {
      work.progress(schedule, call).queries_prepared.wait_for(work.tile.columns * schedule.members.value);
    }
    Walk<ROWS> walk(work.tile, tile_index * schedule.units + unit, up, schedule);
    if (elected()) work.steps = walk.steps(schedule);
    __syncwarp();
    ring.publish(slot);
    load(work, walk);
    __syncwarp();
  }
  const int slot = ring.next_empty();
  if (elected()) queue.items[slot].steps = 0;
  ring.publish(slot);
}
