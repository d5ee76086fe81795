"""The kernels compile for real cards, and fit them."""

import multiprocessing
from concurrent.futures import ProcessPoolExecutor

import pytest
import torch

from tests.backends.triton.offline import resources_of_call

# sm_86 and sm_89 get the tiles of sm_80, with less shared memory.
SHARED_BYTES = {80: 99 * 1024, 90: 227 * 1024, 100: 227 * 1024}


@pytest.fixture(scope="module")
def compiled(tmp_path_factory):
    with (
        pytest.MonkeyPatch.context() as patch,
        ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool,
    ):
        patch.delenv("TRITON_INTERPRET", raising=False)
        patch.setenv("TRITON_CACHE_DIR", str(tmp_path_factory.mktemp("triton")))
        yield lambda *args, **kwargs: pool.submit(resources_of_call, *args, **kwargs).result()


@pytest.mark.parametrize(
    ("capability", "dtype", "dim", "options"),
    [
        (80, torch.bfloat16, 72, {"every_option": True}),
        (80, torch.float16, 256, {"block": 64}),
        (90, torch.bfloat16, 128, {}),
        (90, torch.bfloat16, 256, {}),
        (100, torch.bfloat16, 256, {}),
        (100, torch.float16, 64, {"every_option": True, "block": 16}),
    ],
    ids=str,
)
def test_kernels_use_tensor_cores_and_fit_in_shared_memory(compiled, capability, dtype, dim, options):
    kernels = compiled(capability, dtype, dim, **options)
    assert {kernel["name"] for kernel in kernels} == {"attend", "query_gradient", "key_gradients"}
    for kernel in kernels:
        assert kernel["shared"] <= SHARED_BYTES[capability], kernel
        assert kernel["tensor_memory"] <= 512, kernel
        assert kernel["tensor_cores"] and kernel["async_loads"], kernel


def test_fp32_is_not_rounded_to_tf32_and_new_sizes_do_not_compile_again(compiled):
    first = compiled(80, torch.float32, 24, length=256, heads=4, every_option=True)
    assert not any(kernel["tensor_cores"] for kernel in first)
    for length, heads in [(77, 2), (129, 32)]:
        assert compiled(80, torch.float32, 24, length=length, heads=heads, every_option=True) == first
