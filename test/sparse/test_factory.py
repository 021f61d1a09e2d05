import pytest
import torch

from lidar_seg_ros import InputError
from lidar_seg_ros.sparse import factory
from lidar_seg_ros.sparse.factory import create_backend


@pytest.fixture
def set_triton_version(monkeypatch):
    """Mock a host with one GPU and no spconv. Returns a function that sets the version that Triton reports."""
    triton = pytest.importorskip("triton")
    # Triton reads TRITON_INTERPRET when it decorates the kernels, which later tests use.
    pytest.importorskip("lidar_seg_ros.sparse.triton_backend.backend")
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda index: (8, 7))
    monkeypatch.setattr(torch.version, "cuda", "12.6")
    monkeypatch.setattr(factory, "find_spec", lambda name: triton.__spec__ if name == "triton" else None)
    return lambda version: monkeypatch.setattr(triton, "__version__", version)


@pytest.mark.parametrize("version", ["3.6.0", "3.6.0+git1a2b3c", "3.10.0"])
def test_auto_selects_supported_triton(set_triton_version, version, caplog):
    set_triton_version(version)
    backend = create_backend()
    assert (backend.name, backend.device.type) == ("triton", "cuda")
    assert not caplog.records


@pytest.mark.parametrize("version", ["3.0.0", "3.5.1"])
def test_auto_falls_back_to_cpu_with_old_triton(set_triton_version, version, caplog):
    set_triton_version(version)
    assert create_backend().name == "numba"
    assert f"triton 3.6 or later, got {version}" in caplog.text


@pytest.mark.parametrize(("name", "device"), [("numba", "auto"), ("auto", "cpu")])
def test_explicit_cpu_selection_logs_nothing(set_triton_version, name, device, caplog):
    set_triton_version("3.0.0")
    assert create_backend(name, device).name == "numba"
    assert not caplog.records


@pytest.mark.parametrize("interpret", ["0", "1"])
@pytest.mark.parametrize(("name", "device"), [("triton", "auto"), ("triton", "cpu"), ("auto", "cuda")])
def test_explicit_selection_rejects_old_triton(set_triton_version, name, device, interpret, monkeypatch):
    set_triton_version("3.0.0")
    monkeypatch.setenv("TRITON_INTERPRET", interpret)
    with pytest.raises(InputError, match=r"triton 3\.6 or later, got 3\.0\.0"):
        create_backend(name, device)


@pytest.mark.parametrize(
    ("name", "device", "message"),
    [
        ("fast", "cpu", "unknown backend"),
        ("auto", "gpu", "unknown device"),
        ("numba", "cuda", "runs on the CPU"),
        ("spconv", "cuda:99", "not available"),
        ("triton", "cuda:99", "not available"),
        ("triton", "cpu", "needs a GPU"),
    ],
)
def test_create_backend_rejects_invalid_selection(name, device, message, monkeypatch):
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    with pytest.raises(InputError, match=message):
        create_backend(name, device)
