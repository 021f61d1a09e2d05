"""Back end selection from a back end name and a device name."""

import logging
import os
from importlib import import_module
from importlib.util import find_spec

import torch
from torch.torch_version import TorchVersion

from lidar_seg_ros.common.errors import InputError
from lidar_seg_ros.sparse.backend import Backend
from lidar_seg_ros.sparse.numba_backend.backend import NumbaBackend
from lidar_seg_ros.sparse.spconv_backend import SpconvBackend

logger = logging.getLogger(__name__)

BACKENDS = ("auto", "numba", "triton", "spconv")
_GPU_BACKENDS = ("spconv", "triton")  # in the order that `auto` prefers
_MIN_COMPUTE_CAPABILITY = (7, 5)
_MIN_TRITON_VERSION = "3.6"


def create_backend(name: str = "auto", device: str = "auto") -> Backend:
    """Create the back end `name` on `device`. "auto" selects a usable GPU back end, or else numba on the CPU.

    Raises InputError if a name is unknown or the combination is unavailable.
    """
    if name not in BACKENDS:
        raise InputError(f"unknown backend {name!r}: choose from {', '.join(BACKENDS)}")
    device_type, _, index = device.partition(":")
    if device not in ("auto", "cpu", "cuda") and not (device_type == "cuda" and index.isdecimal()):
        raise InputError(f"unknown device {device!r}: choose from auto, cpu, cuda, cuda:N")
    if device != "cpu":
        name, device = _select_gpu_backend(name, device, int(index or 0))

    if name == "triton":
        if device == "cpu":
            _check_triton_interpreter()
        from lidar_seg_ros.sparse.triton_backend.backend import TritonBackend  # Triton is optional

        return TritonBackend(torch.device(device))
    if name == "spconv":
        if find_spec("spconv") is None:
            raise InputError("backend spconv is not installed: install the extra [spconv], on Python 3.13 or older")
        return SpconvBackend(torch.device(device))
    return NumbaBackend()


def _select_gpu_backend(name: str, device: str, device_index: int) -> tuple[str, str]:
    """Return the names of a usable GPU back end and its device. Only device "auto" falls back to (`name`, "cpu")."""
    reasons = []
    for candidate in _GPU_BACKENDS:
        if name in ("auto", candidate):
            reason = _get_unavailable_reason(candidate, device_index)
            if reason is None:
                return candidate, "cuda" if device == "auto" else device
            reasons.append(reason)
    explanation = "; ".join(dict.fromkeys(reasons))
    if device != "auto":
        raise InputError(f"cannot use device {device}: {explanation or 'backend numba runs on the CPU'}")
    if name in ("auto", "spconv") and torch.cuda.is_available():
        logger.warning("using the CPU although a GPU is present: %s", explanation)
    return name, "cpu"


def _check_triton_interpreter() -> None:
    """Raise InputError unless the Triton kernels can run on the CPU, in Triton's interpreter."""
    if os.environ.get("TRITON_INTERPRET") != "1":
        reason = _get_unavailable_reason("triton", 0) or "choose device cuda"
        raise InputError(f"backend triton needs a GPU that it can use: {reason}")
    if problem := _get_triton_install_problem():
        raise InputError(f"cannot use backend triton: {problem}")


def _get_unavailable_reason(name: str, device_index: int) -> str | None:
    """Return why the back end `name` cannot run on CUDA device `device_index`, or None if it can."""
    if not torch.cuda.is_available() or torch.version.cuda is None or device_index >= torch.cuda.device_count():
        return f"CUDA device {device_index} is not available to torch {torch.__version__}"
    if name == "triton":
        capability = torch.cuda.get_device_capability(device_index)
        if capability < _MIN_COMPUTE_CAPABILITY:
            return "triton needs compute capability {}.{} or later, got {}.{}".format(
                *_MIN_COMPUTE_CAPABILITY, *capability
            )
        return _get_triton_install_problem()
    if find_spec("spconv") is None or import_module("spconv.cppconstants").CPU_ONLY_BUILD:
        return "spconv is not installed for CUDA: install the extra [spconv-cuda], on Python 3.13 or older"
    return None


def _get_triton_install_problem() -> str | None:
    if find_spec("triton") is None:
        return "triton is not installed"
    # Several distributions provide this module, so the package metadata has no fixed name.
    version = import_module("triton").__version__
    if TorchVersion(version) < _MIN_TRITON_VERSION:
        return f"the kernels need triton {_MIN_TRITON_VERSION} or later, got {version}: upgrade torch, which pins it"
    return None
