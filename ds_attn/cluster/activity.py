"""What this rank is doing, in words, and whether it gets anywhere. The watch asks from its own thread."""

import contextlib
import sys
import threading
from collections.abc import Hashable
from pathlib import Path
from types import FrameType

import psutil

# A wait is reported at the line that called into these.
_PLUMBING = (
    "torch.distributed",
    "torch.cuda",
    "deepspeed.comm",
    "ds_attn.parallel",
    "ds_attn.cluster",
    "ds_attn.train.job",
    "concurrent",
    "threading",
)
_phrases: list[str] = []
_begun = 0


class doing(contextlib.ContextDecorator):
    """Labels the main thread's work or wait for the report of a hang. It completes "rank 3 is ..."."""

    def __init__(self, phrase: str) -> None:  # a class, since each step of a pipeline enters hundreds
        self._phrase = phrase

    def __enter__(self) -> None:
        global _begun
        _begun += 1
        _phrases.append(self._phrase)

    def __exit__(self, *_: object) -> None:
        _phrases.pop()


def describe() -> str:
    """Such as "waiting for the checkpoint, in all_reduce at train/loop.py:120"."""
    words, call = _phrases[-1:], None
    frame = _main_frame()
    while frame and frame.f_back and str(frame.f_globals.get("__name__")).startswith(_PLUMBING):
        if "wrapper" not in frame.f_code.co_name:
            call = frame.f_code.co_name
        frame = frame.f_back
    if frame:
        path = "/".join(Path(frame.f_code.co_filename).parts[-2:])
        words.append(f"in {call or frame.f_code.co_name} at {path}:{frame.f_lineno}")
    return ", ".join(words)


def progress_mark() -> Hashable:
    """Changes when the main thread moves on, or any thread reads or writes files.

    Processor time would not do: a rank that waits for its GPU spins.
    """
    frame, files = _main_frame(), None
    with contextlib.suppress(AttributeError, ValueError, RuntimeError, OSError, psutil.Error):  # in a sandbox
        io = psutil.Process().io_counters()
        # A progress bar's redrawing is no progress, so what reaches no disk counts only by the 16 MiB.
        files = io.write_bytes, (io.read_chars + io.write_chars) >> 24
    return frame and (id(frame), id(frame.f_code), frame.f_lasti), _begun, files


def _main_frame() -> FrameType | None:
    return sys._current_frames().get(threading.main_thread().ident or 0)
