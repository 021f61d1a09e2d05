"""A thread that publishes one cloud while the next is segmented. Much of either stage leaves a core idle."""

from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Generic, TypeVar

Item = TypeVar("Item")


class OutputWorker(Generic[Item]):
    """Calls `process_item` on every item in order, with single-threaded kernels."""

    def __init__(self, process_item: Callable[[Item], None]) -> None:
        import numba  # deferred, so that the node starts quickly

        self._process_item = process_item
        self._executor = ThreadPoolExecutor(1, "publishing", numba.set_num_threads, (1,))
        self._future: Future[None] | None = None

    def submit_item(self, item: Item) -> None:
        """Wait for the previous item, so that a slow output delays the caller instead of filling a queue."""
        if self._future is not None:
            self._future.result()
        self._future = self._executor.submit(self._process_item, item)

    def close(self) -> None:
        """Wait for the item in progress."""
        self._executor.shutdown()
