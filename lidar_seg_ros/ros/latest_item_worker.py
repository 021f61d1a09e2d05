"""A worker thread with a queue of one item per key, which keeps the executor free for messages and service calls."""

import threading
from collections.abc import Callable, Hashable
from typing import Generic, TypeVar

Item = TypeVar("Item")
MAX_PENDING_ITEM_COUNT = 16


class LatestItemWorker(Generic[Item]):
    """Calls `process_item` on the latest item of each key, in turn. Calls `on_drop` for each item that it discards."""

    def __init__(self, process_item: Callable[[Item], None], on_drop: Callable[[], None]) -> None:
        self._process_item = process_item
        self._on_drop = on_drop
        self._pending_items: dict[Hashable, Item] = {}  # in processing order
        self._is_closed = False
        self._condition = threading.Condition()
        self._thread = threading.Thread(target=self._process_items, name="labeling", daemon=True)
        self._thread.start()

    def submit_item(self, key: Hashable, item: Item) -> None:
        """Queue `item`. It replaces a pending item of `key` at that item's queue position, so that no key starves."""
        with self._condition:
            if key in self._pending_items:
                self._on_drop()
            elif len(self._pending_items) == MAX_PENDING_ITEM_COUNT:
                self._pop_oldest_item()
                self._on_drop()
            self._pending_items[key] = item
            self._condition.notify()

    def close(self) -> None:
        """Drop the pending items and wait for the one in progress."""
        with self._condition:
            while self._pending_items:
                self._pop_oldest_item()
                self._on_drop()
            self._is_closed = True
            self._condition.notify()
        self._thread.join()

    def _pop_oldest_item(self) -> Item:
        return self._pending_items.pop(next(iter(self._pending_items)))

    def _process_items(self) -> None:
        while True:
            with self._condition:
                self._condition.wait_for(lambda: self._pending_items or self._is_closed)
                if self._is_closed:
                    return
                item = self._pop_oldest_item()
            self._process_item(item)
