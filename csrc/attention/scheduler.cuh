// The loading warp's side of the schedule: it claims work items and walks the visible steps of each.
#pragma once
#include "attention/mask.cuh"

// The steps of one item, last column first: items of one document then read the same columns at about
// the same time, and find them in L2. If rows are keys, each step is taken for each of the unit's heads.
template <RowsAre ROWS>
class Walk {
  int first;  // column, or index into the listed steps
  int count;
  int index;
  int member = 0;

 public:
  DEVICE Walk(const Tile& tile, int range_index, const Schedule& schedule) {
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
      if (ROWS == KEYS && end < tile.columns) index -= uint32_t(first / STEP + index) % count;
    }
  }

  // An item that sees nothing takes one hidden step, so that its zeros are written like any result.
  DEVICE int steps(const Schedule& schedule) const {
    return LAYOUT ? max(count, 1) : ROWS == KEYS ? count * schedule.members : count;
  }

  DEVICE Step next(const Work& work, const Schedule& schedule) {
    Step step;
    if constexpr (LAYOUT) {
      const ListedStep past_the_end = {work.tile.columns};
      const ListedStep listed = count ? schedule.listed_steps[first + index--] : past_the_end;
      step = {listed.column, work.column_head + listed.member, listed.blocks};
    } else {
      step = {first + index * STEP, work.column_head + member};
      if (ROWS == QUERIES) {
        --index;
      } else if (++member == schedule.members) {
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
  for (uint32_t item = blockIdx.x; item <= schedule.last_item;) {
    const uint32_t round = item / schedule.section_units;
    const int tile_index = round % schedule.tile_count;
    const int unit = round / schedule.tile_count * schedule.section_units + item % schedule.section_units;
    const Tile tile = schedule.tiles[tile_index];
    Walk<ROWS> walk(tile, tile_index * schedule.units + unit, schedule);
    const int query_head = ROWS == KEYS ? unit * schedule.members : unit << schedule.stack_log2;
    const int key_head = uint32_t(query_head) / call.group;
    const int row_head = ROWS == KEYS ? key_head : query_head;
    const int column_head = ROWS == KEYS ? query_head : key_head;

    const int slot = ring.next_empty();
    if (elected()) queue.items[slot] = Work{tile, row_head, column_head, unit, walk.steps(schedule)};
    __syncwarp();
    ring.publish(slot);
    load(queue.items[slot], walk);

    // Claiming late keeps the blocks balanced. There is one claim per item, so the count wraps to zero.
    if (lane_index() == 0) item = gridDim.x + atomicInc(call.claimed, schedule.last_item);
    item = uniform(item);
  }
  const int slot = ring.next_empty();
  if (elected()) queue.items[slot].steps = 0;
  ring.publish(slot);
}
