import os
import signal
import time

import pytest
import torch
import torch.distributed as dist

from tests.ranks import RankFailure, run_ranks

pytestmark = pytest.mark.distributed


def add_ranks(offset):
    total = torch.tensor(dist.get_rank() + offset)
    dist.all_reduce(total)
    return dist.get_rank(), int(total)


def fail_on_rank_one(how):
    if dist.get_rank() == 1:
        if how == "raise":
            raise KeyError("the cause")
        if how == "die":
            os.kill(os.getpid(), signal.SIGKILL)
        time.sleep(60)
    dist.barrier()


def test_results_come_in_rank_order():
    assert run_ranks(3, add_ranks, offset=10) == [(0, 33), (1, 33), (2, 33)]


@pytest.mark.parametrize(
    ("how", "message"), [("raise", "KeyError: 'the cause'"), ("die", "status -9"), ("hang", "Timeout")]
)
def test_a_failing_rank_fails_the_test(how, message):
    with pytest.raises(RankFailure, match=message):
        run_ranks(2, fail_on_rank_one, how, timeout=1 if how == "hang" else 60)
