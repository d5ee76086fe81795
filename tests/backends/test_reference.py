import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import ds_attn
from ds_attn import BlockLayout


class LargestTensor(TorchDispatchMode):
    elements = 0

    def __torch_dispatch__(self, function, types, arguments=(), keywords=None):
        result = function(*arguments, **(keywords or {}))
        self.elements = max([self.elements, *(x.numel() for x in tree_leaves(result) if torch.is_tensor(x))])
        return result


@pytest.mark.parametrize(
    "options", [{}, {"dropout_p": 0.1, "layout": BlockLayout.fixed()}], ids=["plain", "options"]
)
def test_memory_is_linear_in_the_length(options):
    def largest(length):
        x = torch.randn(1, length, 1, 4, requires_grad=True)
        with LargestTensor() as mode:
            ds_attn.attention(x, x, x, backend="reference", **options).sum().backward()
        return mode.elements

    assert largest(1024) <= 4 * largest(256) <= 1024 * 64
