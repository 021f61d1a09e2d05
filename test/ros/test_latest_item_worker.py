from queue import SimpleQueue
from threading import Event

from lidar_seg_ros.ros.latest_item_worker import MAX_PENDING_ITEM_COUNT, LatestItemWorker


def process_after_blocking(keyed_items, expected_count):
    """Submit `keyed_items` while the worker is busy. Return the items that it then processes, and the drop count."""
    processed_items = SimpleQueue()
    resume_event = Event()
    drops = []

    def process_item(item):
        processed_items.put(item)
        resume_event.wait()

    worker = LatestItemWorker(process_item, lambda: drops.append(1))
    worker.submit_item("blocking", None)
    processed_items.get()
    for key, item in keyed_items:
        worker.submit_item(key, item)
    resume_event.set()
    items = [processed_items.get(timeout=60) for _ in range(expected_count)]
    worker.close()
    assert processed_items.empty()
    return items, len(drops)


def test_worker_keeps_latest_item_and_queue_position_of_each_key():
    assert process_after_blocking([("a", 1), ("b", 2), ("a", 3), ("c", 4), ("a", 5)], 3) == ([5, 2, 4], 2)


def test_worker_drops_oldest_item_beyond_limit():
    keyed_items = [(index, index) for index in range(MAX_PENDING_ITEM_COUNT + 3)]
    items, drop_count = process_after_blocking(keyed_items, MAX_PENDING_ITEM_COUNT)
    assert (items, drop_count) == (list(range(3, MAX_PENDING_ITEM_COUNT + 3)), 3)
