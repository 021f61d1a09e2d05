import numba

from lidar_seg_ros.ros.output_worker import OutputWorker


def test_worker_processes_items_in_order_without_a_queue():
    results = []
    worker = OutputWorker(lambda item: results.append((item, numba.get_num_threads())))
    for item in range(50):
        worker.submit_item(item)
        assert len(results) >= item
    worker.close()
    assert results == [(item, 1) for item in range(50)]
