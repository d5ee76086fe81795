import copy
import pickle

import numpy as np
import pytest
import torch

import ds_attn
from ds_attn import BlockLayout, Packing
from ds_attn.ops.sparsity_section import layout_from_section

NAMED = [
    BlockLayout.local_strided(4, 16, 2, 3),
    BlockLayout.fixed(4, different_layout_per_head=True, num_different_global_patterns=4),
    BlockLayout.bigbird(4, different_layout_per_head=True, num_random_blocks=2),
    BlockLayout.bigbird(num_random_blocks=3, attention="unidirectional"),
    BlockLayout.longformer(global_block_indices=[1, 9]),
    BlockLayout.variable(4, 16, True, num_random_blocks=1, local_window_blocks=[1, 3]),
]


def picture(blocks):
    return " ".join("".join("#" if seen else "." for seen in row) for row in blocks)


# What DeepSpeed 0.16.9's SparsityConfig classes give for head 1 of 2.
@pytest.mark.parametrize(
    ("section", "expected"),
    [
        ({}, "####...# ####...# ####...# ####...# ...##### ...##### ...##### ...#####"),
        (
            {"attention": "unidirectional", "num_local_blocks": 3},
            "#....... ##...... ###..... ..##.... ..###... ..####.. ..#..##. ..#..###",
        ),
        (
            {
                "different_layout_per_head": True,
                "num_global_blocks": 2,
                "num_different_global_patterns": 2,
                "horizontal_global_attention": True,
            },
            "######## ######## ######.. ######.. ######## ######## ##..#### ##..####",
        ),
        (
            {
                "mode": "variable",
                "local_window_blocks": [1, 3],
                "global_block_indices": [2],
                "global_block_end_indices": [4],
            },
            "#.##.... .###.... .###.... .###.... ..#####. ..#####. ..#####. ..##...#",
        ),
        (
            {"mode": "variable", "local_window_blocks": [3, 2], "horizontal_global_attention": True},
            "######## ###..... ###..... #..##... #..##... #....##. #....##. #......#",
        ),
        (
            {"mode": "bigbird", "num_global_blocks": 2},
            "######## ######## ####.... #####... ##.###.. ##..###. ##...### ##....##",
        ),
        (
            {"mode": "bslongformer", "num_sliding_window_blocks": 4, "global_block_indices": [5, 20]},
            "###..#.. ####.#.. ######.. .#####.. ..#####. ######## ....#### .....###",
        ),
    ],
)
def test_sections_give_deepspeeds_layouts(section, expected):
    assert picture(layout_from_section(section, num_heads=2).blocks(8, 8)[-1]) == expected


@pytest.mark.parametrize("mode", ["fixed", "variable", "bigbird", "longformer"])
def test_unidirectional_layouts_show_no_later_block(mode):
    section = {"num_global_blocks": 2, "num_random_blocks": 2, "global_block_end_indices": [3]}
    blocks = layout_from_section(section | {"mode": mode, "attention": "unidirectional"}, 1).blocks(12, 12)[0]
    assert blocks.diagonal().all() and not np.triu(blocks, 1).any()


def test_phi_3_small_is_the_default_local_strided_pattern():
    layout = BlockLayout.local_strided(32)
    expected = [
        [[j <= i and (i - j < 16 or (j + h + 1) % 8 == 0) for j in range(40)] for i in range(40)]
        for h in range(32)
    ]
    assert layout.block == 64 and layout.blocks(40, 40).tolist() == expected


@pytest.mark.parametrize("layout", NAMED, ids=range(len(NAMED)))
def test_a_shorter_document_gets_the_top_left_corner(layout):
    whole = layout.blocks(23, 23)
    for rows, columns in [(0, 0), (1, 1), (2, 23), (7, 7), (22, 5), (0, 3)]:
        assert np.array_equal(layout.blocks(rows, columns), whole[:, :rows, :columns])


def test_a_document_gives_the_same_result_alone_and_packed():
    q, k, v = torch.randn(3, 400, 4, 4)
    packed = ds_attn.attention(q, k, v, packing=Packing.from_lengths([290, 110]), layout=NAMED[2])
    torch.testing.assert_close(
        packed[None, 290:], ds_attn.attention(*(x[None, 290:] for x in (q, k, v)), layout=NAMED[2])
    )


def test_random_blocks_are_distinct_and_follow_the_seed_and_the_head():
    def random_blocks(seed):
        settings = {"local_window_blocks": [1], "global_block_indices": [], "num_random_blocks": 3}
        return BlockLayout.variable(2, 16, True, **settings, seed=seed).blocks(50, 100)

    blocks = random_blocks(0)
    assert set(blocks.sum(-1)[:, 1:].ravel()) == {3, 4}  # the diagonal is one of the three, or a fourth
    assert np.array_equal(blocks, random_blocks(0))
    assert not np.array_equal(blocks, random_blocks(1)) and not np.array_equal(*blocks)


@pytest.mark.parametrize(
    "layout", [*NAMED, BlockLayout.from_mask(np.eye(6, dtype=bool)[:4, None].repeat(6, 1), 32)], ids=range(7)
)
def test_selected_heads_keep_their_patterns(layout):
    whole = np.broadcast_to(layout.blocks(6, 6), (4, 6, 6))
    assert (layout.select_heads(1, 4).select_heads(1, 3).blocks(6, 6) == whole[2:]).all()


def test_equal_layouts_are_one_key():
    mask = torch.rand(2, 3, 3) < 0.5
    layout = BlockLayout.from_mask(mask, 16)
    assert (
        len(
            {
                layout,
                BlockLayout.from_mask(mask.numpy(), 16),
                BlockLayout.from_mask(mask.long(), 16),
                copy.deepcopy(layout),
                pickle.loads(pickle.dumps(layout)),
            }
        )
        == 1
    )
    assert len({layout, BlockLayout.from_mask(mask, 32), BlockLayout.from_mask(mask.logical_not_(), 16)}) == 3
    assert BlockLayout.longformer(8, global_block_indices=[0]) == layout_from_section(
        {"mode": "bslongformer"}, 8
    )


def test_a_section_may_list_the_keys_of_other_modes():
    assert (
        layout_from_section({"num_random_blocks": 0, "global_block_end_indices": None}, 2)
        == BlockLayout.fixed()
    )
    assert layout_from_section({"mode": "dense", "block": 16}, 2) is None


@pytest.mark.parametrize(
    ("section", "error", "message"),
    [
        ({"mode": "bigbrid"}, ValueError, "'bigbrid'.*'bigbird'"),
        ({"num_local_block": 4}, ValueError, "'num_local_block'.*'num_local_blocks'"),
        ({"block": 48}, ValueError, "block must be one of"),
        ({"block": "16"}, TypeError, "block must be an integer"),
        ({"num_global_blocks": 3}, ValueError, "num_global_blocks must divide"),
        ({"num_different_global_patterns": 2}, ValueError, "needs different_layout_per_head"),
        ({"different_layout_per_head": "false"}, TypeError, "different_layout_per_head"),
        ({"attention": "causal"}, ValueError, "unidirectional"),
        ({"attention": "unidirectional", "horizontal_global_attention": True}, ValueError, "horizontal"),
        ({"mode": "variable", "local_window_blocks": [2, 0]}, ValueError, r"local_window_blocks\[1\]"),
        ({"mode": "longformer", "global_block_end_indices": [1, 2]}, ValueError, "global_block_end_indices"),
        ({"mode": "local_strided", "vertical_stride": 0}, ValueError, "vertical_stride"),
    ],
)
def test_bad_sections_name_the_key(section, error, message):
    with pytest.raises(error, match=message):
        layout_from_section(section, num_heads=2)


def test_bad_masks():
    x, mask = torch.randn(1, 33, 2, 4), torch.ones(1, 2, 2, dtype=torch.bool)
    with pytest.raises(ValueError, match=r"2 by 2 blocks.*needs 3 by 3"):
        ds_attn.attention(x, x, x, layout=BlockLayout.from_mask(mask, 16))
    with pytest.raises(ValueError, match="layout has 3 heads, but q has 2"):
        ds_attn.attention(x, x, x, layout=BlockLayout.from_mask(mask.expand(3, 2, 2), 32))
    with pytest.raises(TypeError, match="booleans"):
        BlockLayout.from_mask(mask.float(), 16)
    with pytest.raises(ValueError, match="q blocks, k blocks"):
        BlockLayout.from_mask(mask[0], 16)
