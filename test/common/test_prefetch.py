import threading

from lidar_seg_ros.inference.parallel import map_scans


def test_map_scans_yields_futures_of_selected_items_in_order(segmenter):
    jobs = map_scans(segmenter, lambda item: -item, range(200), lambda item: item % 3 == 0)
    assert [(item, future and future.result()) for item, future in jobs] == [
        (i, None if i % 3 else -i) for i in range(200)
    ]


def test_map_scans_bounds_read_ahead(segmenter):
    items = iter(range(1000))
    released = threading.Event()
    jobs = map_scans(segmenter, lambda item: item or released.wait(60), items)
    assert next(jobs)[0] == 0
    released.set()
    jobs.close()
    assert next(items) < 10
