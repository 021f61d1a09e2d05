import os
from pathlib import Path

import pytest
import torch
from helpers import simulate_scan
from hypothesis import settings

from lidar_seg_ros import Segmenter
from lidar_seg_ros.cli.main import main
from lidar_seg_ros.io.bag_reader import is_bag
from lidar_seg_ros.sparse.factory import create_backend
from lidar_seg_ros.sparse.numba_backend.backend import NumbaBackend
from lidar_seg_ros.sparse.numba_backend.cpu_features import HAS_INT8

# Without a GPU, Triton's kernels run in its interpreter. Triton reads this variable when the kernels are imported.
if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=60, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def segmenter():
    return Segmenter(device="cpu")


@pytest.fixture(params=["numba", "numba-fast", "spconv", "triton"])
def backend(request, monkeypatch):
    name = request.param
    thread_count = torch.get_num_threads()
    if name == "numba-fast" and not HAS_INT8:
        pytest.skip("this CPU has no int8 kernels")
    if name == "triton":
        pytest.importorskip("triton")
    if name == "spconv":
        # spconv's CPU backward pass requests a CUDA stream that it never uses, and has a data race.
        monkeypatch.setattr(pytest.importorskip("spconv.pytorch.ops"), "get_current_stream", lambda: 0)
        torch.set_num_threads(1)
    if name.startswith("numba"):
        yield NumbaBackend(exact=name == "numba")
    else:
        yield create_backend(name, "cpu" if name == "spconv" else "auto")
    torch.set_num_threads(thread_count)


@pytest.fixture(scope="session")
def street_cloud():
    """An organized 32-beam cloud with `ring` and `truth`."""
    return simulate_scan("HDL-32E")


@pytest.fixture(scope="session")
def data_directory():
    if not os.environ.get("LIDAR_SEG_DATA"):
        pytest.skip("LIDAR_SEG_DATA is not set to a directory of real scans")
    return Path(os.environ["LIDAR_SEG_DATA"])


@pytest.fixture
def run_cli(capsys):
    """Return a function that runs lidar-seg, asserts its exit `status`, and returns its stdout and stderr."""

    def run_command(*arguments, status=0):
        exit_code = main([str(argument) for argument in arguments])
        output = "".join(capsys.readouterr())
        assert exit_code == status, output
        return output

    return run_command


@pytest.fixture(scope="session")
def recordings(data_directory):
    paths = sorted((data_directory / "recordings").glob("*/**/*"))
    recording_paths = [
        path
        for path in paths
        if path.suffix == ".pcd" or (is_bag(path) and not (path.parent / "metadata.yaml").exists())
    ]
    assert len(recording_paths) >= 19
    return recording_paths
