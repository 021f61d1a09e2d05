"""Segmentation of several scans at once, for throughput."""

from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Future
from typing import TypeVar

from lidar_seg_ros.common.prefetch import get_worker_count, map_with_prefetch
from lidar_seg_ros.inference.segmenter import Segmenter

Item = TypeVar("Item")
Result = TypeVar("Result")


def map_scans(
    segmenter: Segmenter,
    function: Callable[[Item], Result],
    items: Iterable[Item],
    is_selected: Callable[[Item], bool] = lambda _: True,
) -> Generator[tuple[Item, Future[Result] | None], None, None]:
    """Run `map_with_prefetch` with as many workers as the back end of `segmenter` supports.

    One scan per worker needs no synchronization between threads, and overlaps computation with I/O.
    """
    segmenter.warm_up()  # in the calling thread, where SIGINT can interrupt compilation
    worker_count = get_worker_count() if segmenter.backend.is_thread_safe else 1
    yield from map_with_prefetch(function, items, worker_count, is_selected)
