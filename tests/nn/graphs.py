"""CUDA graphs for a CPU: a capture notes each operation, and a replay runs it on the same memory."""

import contextlib
from types import SimpleNamespace
from unittest import mock

import torch
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode


class _Torch:
    """`torch`, with another `cuda`."""

    def __init__(self, cuda):
        self.cuda = cuda

    def __getattr__(self, name):
        return getattr(torch, name)


def _unowned(value):
    """A graph knows only addresses. Sums of gradients count their owners, and are kept alive by others."""
    if not isinstance(value, torch.Tensor):
        return value
    storage = value.untyped_storage()
    same = torch._C._construct_storage_from_data_pointer(storage.data_ptr(), value.device, storage.nbytes())
    return value.new_empty(0).set_(same, value.storage_offset(), value.shape, value.stride())


class _Graph(TorchDispatchMode):
    capturing = None

    def capture_begin(self, pool, mode):
        self.steps, self.pool, _Graph.capturing = [], pool, self
        self.__enter__()

    def capture_end(self):
        self.__exit__(None, None, None)
        _Graph.capturing = None

    def note(self, function, *args, **kwargs):
        with torch._C._DisableTorchDispatch():
            self.steps.append((function, *pytree.tree_map(_unowned, (args, kwargs))))

    def replay(self):
        for function, args, kwargs in self.steps:
            function(*args, **kwargs)

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        name, kwargs = function.name(), kwargs or {}
        if function.is_view or any(word in name for word in ("set_", "_unsafe_view")):
            return function(*args, **kwargs)
        if function._schema.is_mutable:
            self.note(function, *args, **kwargs)
            return args[0] if function._schema.returns else None
        result = function(*args, **kwargs).fill_(torch.nan)  # nothing runs in a capture
        self.pool.append(result)
        if "empty" not in name:
            self.note(
                lambda out, *given, **named: out.copy_(function(*given, **named)), result, *args, **kwargs
            )
        return result


@contextlib.contextmanager
def graphs_anywhere(free_bytes=2**40):
    if torch.cuda.is_available():
        yield
        return
    from ds_attn.nn.fast.launch import Kernel

    def launch(*args, run=Kernel.launch, **kwargs):
        return _Graph.capturing.note(run, *args, **kwargs) if _Graph.capturing else run(*args, **kwargs)

    nothing = "Stream current_stream empty_cache is_current_stream_capturing memory_allocated memory_reserved"
    cuda = SimpleNamespace(
        **dict.fromkeys([*nothing.split(), "max_memory_reserved"], int),
        CUDAGraph=_Graph,
        graph_pool_handle=list,
        stream=contextlib.nullcontext,
        mem_get_info=lambda: (free_bytes, 2**40),
    )
    with contextlib.ExitStack() as stack:
        for module in ("nn.fast.tape", "nn.fast.recording", "pipeline.recorder"):
            stack.enter_context(mock.patch(f"ds_attn.{module}.torch", _Torch(cuda)))
        stack.enter_context(mock.patch.object(Kernel, "launch", launch))
        yield
