import numpy as np
import torch

from ds_attn.backends.interface import Documents, Options
from ds_attn.backends.triton.plan import plan, work_items
from ds_attn.backends.triton.tiles import Tiles


def one_row(q_lengths, k_lengths):
    q, k = np.array(q_lengths), np.array(k_lengths)
    return Documents(1, int(q.sum()), int(k.sum()), np.zeros_like(q), q.cumsum() - q, q, k.cumsum() - k, k)


def test_hidden_tiles_are_skipped_and_only_boundary_tiles_are_masked():
    random = np.random.default_rng(0)
    for _ in range(300):
        q_length, k_length = random.integers(0, 70, 2)
        left, right = random.choice([None, 0, 3, 8, 31, 2**30], 2)
        tiles, hold_keys = Tiles(*random.choice([4, 8, 16], 2), 4, 2), random.random() < 0.5
        distance = np.arange(k_length) - np.arange(q_length)[:, None] - (k_length - q_length)
        visible = (-distance <= (np.inf if left is None else left)) & (
            distance <= (np.inf if right is None else right)
        )
        visible = visible.T if hold_keys else visible
        visible = np.pad(visible, ((0, 0), (0, -visible.shape[1] % tiles.streamed)))

        items = work_items(one_row([q_length], [k_length]), Options(1.0, left, right), tiles, hold_keys)
        assert sorted(items[:, 8]) == list(range(0, len(visible), tiles.held))
        for first, begin, interior_begin, interior_end, end in items[:, 8:13]:
            strip = visible[first : first + tiles.held]
            assert list(range(begin, end)) == list(
                strip.any(0).reshape(-1, tiles.streamed).any(1).nonzero()[0]
            )
            whole = strip.all(0).reshape(-1, tiles.streamed).all(1)
            assert list(range(interior_begin, interior_end)) == list(whole.nonzero()[0])


def test_one_long_document_adds_no_work_for_many_short_ones():
    lengths = [16] * 80_000 + [128 * 1000]
    arguments = (
        one_row(lengths, lengths),
        Options(1.0, right=0),
        Tiles(128, 64, 4, 2),
        False,
        torch.device("cpu"),
    )
    assert len(plan(*arguments).items.on_current_stream()[0]) == 80_000 + 1000
    assert plan(*arguments) is plan(*arguments)
