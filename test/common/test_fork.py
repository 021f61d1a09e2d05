import os
import subprocess
import sys

PROGRAM = """
import multiprocessing
import numpy as np
from lidar_seg_ros import Segmenter

points = np.random.default_rng(0).normal((0, 0, -1.7), (10, 10, 0.2), (20000, 3))
segmenter = Segmenter(device="cpu")
expected = segmenter.segment(points)

def segment_points(creates_segmenter):
    return (Segmenter(device="cpu") if creates_segmenter else segmenter).segment(points)

with multiprocessing.get_context("fork").Pool(2) as pool:
    results = pool.map_async(segment_points, [False, True]).get(timeout=240)
for actual in (*results, segmenter.segment(points)):
    np.testing.assert_array_equal(actual.labels, expected.labels)
    np.testing.assert_array_equal(actual.obstacles, expected.obstacles)
    np.testing.assert_allclose(actual.probabilities, expected.probabilities, atol=1e-5)
"""


def test_forked_pool_returns_parent_results_after_kernels_have_run():
    environment = os.environ | {"NUMBA_NUM_THREADS": "2", "OMP_NUM_THREADS": "2"}
    process = subprocess.run([sys.executable, "-c", PROGRAM], env=environment, capture_output=True, text=True)
    assert process.returncode == 0, process.stderr
