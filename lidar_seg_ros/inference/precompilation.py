"""Compilation on the other cores at the first start.

Numba compiles one kernel at a time in a process. So further processes fill its cache, starting with the last stage
of the pipeline, while the caller compiles from the first stage and loads whatever is ready. Nothing waits for them.
This module must not import torch, which would delay them by seconds.
"""

import atexit
import logging
import subprocess
import sys
import threading

import numpy as np

from lidar_seg_ros.common.jit import get_thread_count, is_cache_cold
from lidar_seg_ros.inference.ground_surface import compute_ground_mask
from lidar_seg_ros.preprocessing.beam_matching import match_beams
from lidar_seg_ros.preprocessing.features import compute_shape_features
from lidar_seg_ros.preprocessing.preprocessor import make_warm_up_scan
from lidar_seg_ros.sensor.beams import find_beams
from lidar_seg_ros.sparse.backend import ConvSpec, ConvType
from lidar_seg_ros.sparse.numba_backend.cpu_features import LANES
from lidar_seg_ros.sparse.numba_backend.kernel_map import KernelMapCache
from lidar_seg_ros.sparse.numba_backend.kernels import conv_forward
from lidar_seg_ros.sparse.numba_backend.packing import pack_weights

logger = logging.getLogger(__name__)
_started = threading.Event()


def _compile_ground_mask() -> None:
    _, points, _ = make_warm_up_scan()
    compute_ground_mask(points, points, 0.1)


def _compile_convolution() -> None:
    kernel_map = KernelMapCache(np.arange(LANES), 1)[ConvSpec(ConvType.POINT, 0)]
    matrix = np.zeros((LANES, LANES), np.float32)
    conv_forward(kernel_map, [matrix], pack_weights([matrix[None]]), matrix[0])


def _compile_voxelization() -> None:
    compute_shape_features(make_warm_up_scan()[1], 1.0)


def _compile_beam_matching() -> None:
    layout, points, _ = make_warm_up_scan()
    find_beams(points)
    match_beams(points, None, layout)


_STAGES = {
    "ground_mask": _compile_ground_mask,
    "convolution": _compile_convolution,
    "voxelization": _compile_voxelization,
    "beam_matching": _compile_beam_matching,
}


def start_precompilation(includes_convolution: bool) -> None:
    """If the cache is empty, log that and start the processes. They end with this one."""
    if _started.is_set() or not is_cache_cold():
        return
    _started.set()
    logger.warning("compiling the kernels for this CPU, which can take a minute; later starts load them from the cache")
    stages = [stage for stage in _STAGES if includes_convolution or stage != "convolution"]
    process_count = min(get_thread_count() - 1, len(stages))
    # The caller's search path replaces the default one, which starts with the working directory.
    program = f"import sys; sys.path[:] = {list(map(str, sys.path))!r}; import {__name__} as module; module.main()"
    for index in range(process_count):
        # Errors are discarded: the caller compiles any kernel that is missing, and reports them itself.
        process = subprocess.Popen(
            [sys.executable, "-c", program, *stages[index::process_count]],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
        )
        atexit.register(process.terminate)
        threading.Thread(target=process.wait, daemon=True).start()


def main() -> None:
    for stage in sys.argv[1:]:
        _STAGES[stage]()
