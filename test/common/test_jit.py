import os
import subprocess
import sys

import numpy as np
import pytest

from lidar_seg_ros.common.jit import compact_chunks, jit_tasks, take_rows

KERNEL_PROGRAM = """
from lidar_seg_ros.common.jit import jit_serial

@jit_serial
def increment(value):
    return value + 1

print(increment(1), sum(increment.stats.cache_hits.values()))
"""


@jit_tasks
def add_task_index(task, counts):
    if counts[task] < 0:
        raise ValueError
    counts[task] += task


@pytest.fixture
def run_read_only(tmp_path):
    """Return a function that runs a kernel for which Numba has no writable directory, even as root."""
    (tmp_path / "kernel.py").write_text(KERNEL_PROGRAM)
    (tmp_path / "__pycache__").touch()
    environment = os.environ | dict.fromkeys(("HOME", "XDG_CACHE_HOME", "NUMBA_CACHE_DIR"), os.devnull)
    environment["TMPDIR"] = str(tmp_path)
    command = [sys.executable, tmp_path / "kernel.py"]
    return lambda: subprocess.run(command, env=environment, capture_output=True, text=True, check=True)


def test_read_only_installation_caches_in_temporary_directory(run_read_only):
    results = [run_read_only() for _ in range(2)]
    assert [(result.stdout, result.stderr) for result in results] == [("2 0\n", ""), ("2 1\n", "")]


def test_temporary_cache_directory_that_others_can_write_is_not_used(run_read_only, tmp_path):
    directory = tmp_path / f"lidar_seg_ros-kernels-{os.getuid()}"
    directory.mkdir()
    directory.chmod(0o777)
    result = run_read_only()
    assert result.stdout == "2 0\n"
    assert "NUMBA_CACHE_DIR" in result.stderr
    assert not list(directory.iterdir())


@pytest.mark.parametrize("task_count", [0, 1, 2, 37])
def test_jit_tasks_runs_each_task_once(task_count):
    counts = np.ones(40, np.int64)
    add_task_index(task_count, counts)
    assert counts.tolist() == [1 + task * (task < task_count) for task in range(40)]


def test_jit_tasks_raises_if_a_task_fails():
    with pytest.raises(RuntimeError, match="add_task_index"):
        add_task_index(3, np.array([0, -1, 0], np.int64))


@pytest.mark.parametrize(
    "values", [np.arange(200) % 3 == 0, np.arange(200, dtype=np.float32), np.eye(200, 3, dtype="f4")]
)
@pytest.mark.parametrize("row_count", [0, 20001])
def test_take_rows_matches_indexing(values, row_count):
    indices = np.random.default_rng(0).integers(0, len(values), row_count, np.int32)
    np.testing.assert_array_equal(take_rows(values, indices), values[indices], strict=True)


@pytest.mark.parametrize(
    ("row_count", "row_counts", "expected"),
    [(0, [0, 0], []), (9, [3, 3, 3], range(9)), (9, [2, 3, 1], [0, 1, 3, 4, 5, 6]), (7, [0, 0, 3], [4, 5, 6])],
)
def test_compact_chunks_concatenates_leading_rows(row_count, row_counts, expected):
    rows = np.arange(row_count, dtype=np.float32)[:, None].repeat(3, axis=1)
    assert rows[: compact_chunks(rows, np.array(row_counts))].tolist() == [[row] * 3 for row in expected]
