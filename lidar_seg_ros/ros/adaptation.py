"""Online adaptation: runs `lidar-seg adapt` on a sample of the node's scans, in an idle-priority subprocess.

Adaptation runs once and always starts from the configured model, so the weights cannot drift.
"""

import os
import subprocess
import sys
import time
from pathlib import Path
from tempfile import TemporaryDirectory

from lidar_seg_ros.inference.result import Segmentation
from lidar_seg_ros.io.point_cloud import get_precise_positions, select_model_inputs
from lidar_seg_ros.io.scan_files import write_scan
from lidar_seg_ros.io.scan_source import StampedCloud
from lidar_seg_ros.model.serialization import Model, load_model, save_model

SCAN_COUNT = 32
SCAN_INTERVAL_S = 1.0
_SCAN_DIRECTORY = "scans"
_SOURCE_MODEL_FILE = "source.safetensors"
_ADAPTED_MODEL_FILE = "adapted.safetensors"
_LOG_FILE = "log"
ADAPT_ARGUMENTS = (
    f"adapt {_SCAN_DIRECTORY} -o {_ADAPTED_MODEL_FILE} --model {_SOURCE_MODEL_FILE} --beam-layout none --device cpu"
)
_SINGLE_THREAD_ENVIRONMENT = dict.fromkeys(("NUMBA_NUM_THREADS", "OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS"), "1")


class BackgroundAdaptation:
    """Collects `SCAN_COUNT` scans in a temporary directory, then adapts `model` to them."""

    def __init__(self, model: Model, min_range: float | None) -> None:
        self._options: dict[str, object] = {"origin": "0,0,0", "min-range": min_range}
        self._temporary_directory = TemporaryDirectory(prefix="lidar-seg-")
        self._directory = Path(self._temporary_directory.name)
        (self._directory / _SCAN_DIRECTORY).mkdir()
        save_model(model, self._directory / _SOURCE_MODEL_FILE)
        self._scan_count = 0
        self._next_scan_time = 0.0
        self._process: subprocess.Popen[bytes] | None = None

    @property
    def progress(self) -> str:
        return "training" if self._process else f"collecting, {self._scan_count} of {SCAN_COUNT} scans"

    def collect_scan(self, scan: StampedCloud, result: Segmentation) -> None:
        """Store the points that were network input, relative to the sensor, at most once per `SCAN_INTERVAL_S`."""
        if self._scan_count == SCAN_COUNT or time.monotonic() < self._next_scan_time or result.ground is None:
            return
        path = self._directory / _SCAN_DIRECTORY / f"{self._scan_count:02}.pcd"
        cloud = select_model_inputs(scan.cloud, result.kept)
        cloud["x"], cloud["y"], cloud["z"] = (get_precise_positions(scan.cloud)[result.kept] - result.ground.origin).T
        write_scan(cloud, path)
        if scan.up is not None:
            self._options["up"] = ",".join(f"{component:.6f}" for component in result.ground.normal)
        self._scan_count += 1
        self._next_scan_time = time.monotonic() + SCAN_INTERVAL_S

    def poll_model(self) -> Model | None:
        """Start training once all scans are collected. Return the adapted model, or None until it is ready.

        Raises OSError if the subprocess fails.
        """
        if self._process is None and self._scan_count == SCAN_COUNT:
            self._start_training()
        if self._process is None or self._process.poll() is None:
            return None
        if self._process.returncode:
            log_lines = (self._directory / _LOG_FILE).read_text(errors="replace").splitlines()
            raise OSError(f"lidar-seg adapt exited with status {self._process.returncode}: {''.join(log_lines[-1:])}")
        return load_model(self._directory / _ADAPTED_MODEL_FILE)

    def close(self) -> None:
        """Kill the subprocess and delete the temporary directory."""
        if self._process:
            self._process.kill()
            self._process.communicate()
        self._temporary_directory.cleanup()

    def _start_training(self) -> None:
        # sys.path may have entries relative to the node's working directory, which the subprocess does not inherit.
        python_path = os.pathsep.join(str(Path(path).resolve()) for path in sys.path)
        options = [f"--{name}={value}" for name, value in self._options.items() if value is not None]
        with (self._directory / _LOG_FILE).open("wb") as log_file:
            self._process = subprocess.Popen(
                [sys.executable, "-m", "lidar_seg_ros.ros.adaptation_process", *ADAPT_ARGUMENTS.split(), *options],
                cwd=self._directory,
                env=os.environ | _SINGLE_THREAD_ENVIRONMENT | {"PYTHONPATH": python_path},
                stdin=subprocess.PIPE,
                stdout=log_file,
                stderr=log_file,
            )
        os.sched_setscheduler(self._process.pid, os.SCHED_IDLE, os.sched_param(0))
