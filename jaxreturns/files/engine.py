"""Running tasks on Dask: this machine's threads, or a cluster."""

import contextlib
import dataclasses
import os
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

from dask import threaded
from dask.base import compute
from dask.delayed import delayed
from rich.console import Console
from rich.progress import Progress, TimeElapsedColumn

from jaxreturns._src.call.arrays import Refusal

Item = TypeVar("Item")
Result = TypeVar("Result")


@dataclasses.dataclass(frozen=True)
class Engine:
    scheduler: Any
    workers: int
    progress: Progress

    def map(
        self, label: str, task: Callable[[Item], Result], items: Sequence[Item], each_worker: int = 8
    ) -> Iterator[Result]:
        """Results in order, with at most `each_worker` a worker in memory. A task may run twice."""
        bar = self.progress.add_task(label, total=len(items))
        wave = self.workers * each_worker
        for start in range(0, len(items), wave):
            # Wrapped in a closure, as Dask would take a dataclass apart to look for tasks in it.
            tasks = [delayed(lambda item=item: [task(item)])() for item in items[start : start + wave]]
            for (result,) in compute(*tasks, scheduler=self.scheduler, num_workers=self.workers):
                yield result
                self.progress.advance(bar)


@contextlib.contextmanager
def start(cluster: str | None, workers: int | None, show_progress: bool) -> Iterator[Engine]:
    if workers is not None and workers < 1:
        raise Refusal(f"--workers is {workers} but must be at least 1.")
    console = Console(stderr=True)
    with contextlib.ExitStack() as stack:
        scheduler: Any = threaded.get
        if cluster is not None:
            from distributed import Client

            scheduler = stack.enter_context(Client(cluster, timeout=10, set_as_default=False))
            workers = workers or max(1, sum(scheduler.nthreads().values()))
        columns = (*Progress.get_default_columns(), TimeElapsedColumn())
        quiet = not (show_progress and console.is_terminal)
        progress = stack.enter_context(Progress(*columns, console=console, transient=True, disable=quiet))
        # Each local worker holds a chunk, so their number is capped to keep memory bounded.
        yield Engine(scheduler, workers or min(os.cpu_count() or 1, 4), progress)
