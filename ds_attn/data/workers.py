"""Runs a function on the host's cores, and gives the results in order."""

import collections
import gc
import itertools
import multiprocessing
import os
import signal
import sys
import threading
from collections.abc import Callable, Generator, Iterator
from concurrent.futures import Future, ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from typing import Any, TypeVar

from ds_attn.errors import UsageError

Task = TypeVar("Task")
Result = TypeVar("Result")

_TASKS_WITHOUT_WORKERS = 4  # so few are done before workers would have started
MOST_WORKERS = 32  # the one process that reads and packs cannot feed more
_function: Callable[[Any], Any]  # in a worker


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1


def in_order(
    function: Callable[[Task], Result], tasks: Iterator[Task], workers: int
) -> Generator[Result, None, None]:
    """As `map`, errors included. Only a few tasks are held at a time."""
    os.environ["TOKENIZERS_PARALLELISM"] = "false"  # their threads would not survive the fork
    yield from map(function, itertools.islice(tasks, _TASKS_WITHOUT_WORKERS if workers > 1 else None))
    # Forked workers need not import Transformers or load the tokenizer again. None of them touches CUDA.
    pool = ProcessPoolExecutor(workers, multiprocessing.get_context("fork"), _start_worker, (function,))
    pending: collections.deque[Future[Result]] = collections.deque()
    try:
        while True:
            try:
                pending.append(pool.submit(_run, next(tasks)))
            except (StopIteration, UsageError) as end:
                yield from (future.result() for future in pending)  # an earlier task's error comes first
                if isinstance(end, StopIteration):
                    return
                raise
            if len(pending) > 3 * workers:
                yield pending.popleft().result()
    except BrokenProcessPool:
        raise UsageError(
            "A process that prepares the data was killed, perhaps for lack of memory. Pass fewer --workers"
        ) from None
    finally:
        pool.shutdown(cancel_futures=True)


def _start_worker(function: Callable[[Any], Any]) -> None:
    global _function
    _function = function
    gc.freeze()  # or the collector would copy the parent's memory, page by page
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    threading.Thread(target=_end_with_parent, daemon=True).start()


def _end_with_parent() -> None:
    """A worker that outlived a killed rank would keep its connections and its lock on the output open."""
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)


def _run(task: Any) -> Any:
    return _function(task)
