"""Running tasks on this machine's threads, or on a Dask cluster."""

import collections
import contextlib
import dataclasses
import itertools
import os
from collections.abc import Callable, Iterable, Iterator, Sized
from concurrent.futures import Executor, ThreadPoolExecutor
from typing import TypeVar

import numpy as np
from rich.console import Console
from rich.progress import Progress, TimeElapsedColumn

from jaxreturns._src.call.arrays import Refusal, static_bool
from jaxreturns._src.extras import require_extra

Item = TypeVar("Item")
Result = TypeVar("Result")

MOST_THREADS = 4
"""By default. Each holds a chunk, so this bounds memory."""


@dataclasses.dataclass(frozen=True)
class Engine:
    executor: Executor
    workers: int
    progress: Progress

    def map(
        self, label: str, task: Callable[[Item], Result], items: Iterable[Item], each_worker: int = 8, total: int = 0
    ) -> Iterator[Result]:
        """Results in order, with at most `each_worker` a worker waiting in memory. A task may run twice."""
        bar = self.progress.add_task(label, total=len(items) if isinstance(items, Sized) else total)
        # In a closure, as Dask would take a dataclass apart to look for tasks in it.
        futures = (self.executor.submit(lambda item=item: task(item)) for item in items)
        running = collections.deque(itertools.islice(futures, self.workers * each_worker))
        while running:
            result = running.popleft().result()
            running.extend(itertools.islice(futures, 1))
            self.progress.advance(bar)
            yield result


@contextlib.contextmanager
def start(cluster: str | None, workers: int | None, show_progress: bool) -> Iterator[Engine]:
    show_progress = static_bool("progress", show_progress)
    if workers is not None and workers < 1:
        raise Refusal(f"--workers is {workers} but must be at least 1.")
    with contextlib.ExitStack() as stack:
        if cluster is None:
            workers = workers or min(os.cpu_count() or 1, MOST_THREADS)
            _keep_freed_memory()
            executor = ThreadPoolExecutor(workers)
            stack.callback(executor.shutdown, wait=False, cancel_futures=True)
        else:
            require_extra("files", "--cluster", "distributed")
            from distributed import Client

            client = stack.enter_context(Client(cluster, timeout=10, set_as_default=False))
            workers = workers or max(1, sum(client.nthreads().values()))  # pyright: ignore[reportAttributeAccessIssue]
            executor = client.get_executor(pure=False)
        console = Console(stderr=True)
        columns = (*Progress.get_default_columns(), TimeElapsedColumn())
        quiet = not (show_progress and console.is_terminal)
        progress = stack.enter_context(Progress(*columns, console=console, transient=True, disable=quiet))
        yield Engine(executor, workers, progress)


def _keep_freed_memory() -> None:
    """Spare each task the page faults of getting its arrays from the system afresh.

    glibc keeps twice as much free memory as the largest allocation yet freed, if that was under 32 MB.
    """
    np.empty(30 << 20, np.uint8)
