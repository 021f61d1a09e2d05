"""An ordered, multithreaded map with bounded read-ahead, for throughput rather than latency."""

from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

import numba

from lidar_seg_ros.common.jit import get_thread_count

Item = TypeVar("Item")
Result = TypeVar("Result")
_MAX_WORKER_COUNT = 4  # each holds a scan in memory


def get_worker_count() -> int:
    """Return the largest worker count that divides Numba's thread count, up to _MAX_WORKER_COUNT."""
    thread_count = get_thread_count()  # starts Numba's thread pool, without which threading_layer() raises
    if numba.threading_layer() == "workqueue":  # Numba's fallback layer is not thread-safe
        return 1
    return max(divisor for divisor in range(1, _MAX_WORKER_COUNT + 1) if thread_count % divisor == 0)


def map_with_prefetch(
    function: Callable[[Item], Result],
    items: Iterable[Item],
    worker_count: int,
    is_selected: Callable[[Item], bool] = lambda _: True,
) -> Generator[tuple[Item, Future[Result] | None], None, None]:
    """Yield each item in order, with the future of `function(item)`, or None if it is not selected.

    At most 2 * `worker_count` selected items are read ahead. The workers divide Numba's threads equally.
    """
    queue: deque[tuple[Item, Future[Result] | None]] = deque()
    future_count = 0  # in `queue`
    with ThreadPoolExecutor(
        worker_count, initializer=numba.set_num_threads, initargs=(get_thread_count() // worker_count,)
    ) as executor:
        for item in items:
            future = executor.submit(function, item) if is_selected(item) else None
            queue.append((item, future))
            future_count += future is not None
            while queue and ((oldest := queue[0][1]) is None or oldest.done() or future_count > 2 * worker_count):
                future_count -= oldest is not None
                yield queue.popleft()
        yield from queue
