import torch

from ds_attn.nn.linear import ColumnLinear
from tests.sgd import seed_weights


def test_an_adapter_changes_only_its_part_and_drops_out_only_in_training():
    linear = ColumnLinear(16, (3, 4, 5), bias=True)
    linear.add_adapter("k", range(1, 2), rank=2, scale=3.0, dropout=0.5)
    seed_weights(linear)
    inputs = torch.randn(7, 16, generator=torch.Generator().manual_seed(0))

    def expected(adapter_inputs):
        outputs = inputs @ linear.weight.T + linear.bias
        outputs[:, 3:7] += 3 * adapter_inputs @ linear.lora_A_k.T @ linear.lora_B_k.T
        return outputs

    torch.manual_seed(0)
    dropped = torch.nn.functional.dropout(inputs, 0.5)
    torch.manual_seed(0)
    torch.testing.assert_close(linear(inputs), expected(dropped))
    torch.testing.assert_close(linear.eval()(inputs), expected(inputs))
