"""A drive as a Rerun recording: the scans, their poses, the trajectory and the map."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np

from lidar_seg_ros.common.arrays import FloatArray, UInt8Array
from lidar_seg_ros.common.errors import InputError
from lidar_seg_ros.evaluation.colouring import Legend
from lidar_seg_ros.evaluation.drive_frames import DriveFrame
from lidar_seg_ros.io.atomic_write import write_atomically

_SCAN_POINT_RADIUS_M = 0.04
_MAP_POINT_RADIUS_M = 0.03
_TRAJECTORY_RADIUS_M = 0.08


def check_rerun_installed() -> None:
    if find_spec("rerun") is None:
        raise InputError("a .rrd output needs Rerun: run `pip install rerun-sdk`, or install the extra `rerun`")


class DriveRecording:
    def __init__(self, stream: Any) -> None:
        self._stream = stream

    def add_frames(self, frames: Iterable[DriveFrame], legend: Legend) -> int:
        """Log each scan and its pose on the timeline `time`, then the trajectory. Return the scan count."""
        import rerun

        self._log_legend("world/sensor", legend)
        positions = []
        for frame in frames:
            self._stream.set_time("time", duration=frame.time_s)
            self._stream.log(
                "world/sensor", rerun.Transform3D(translation=frame.pose[:3, 3], mat3x3=frame.pose[:3, :3])
            )
            self._log_points("world/sensor/scan", frame.scan.points, frame.colour_indices, _SCAN_POINT_RADIUS_M)
            positions.append(frame.pose[:3] @ [0, 0, frame.sensor_height, 1])
        trajectory = rerun.LineStrips3D([np.array(positions)], radii=_TRAJECTORY_RADIUS_M, colors=(255, 255, 255))
        self._stream.log("world/trajectory", trajectory, static=True)
        return len(positions)

    def add_map(self, points: FloatArray, colour_indices: UInt8Array, legend: Legend) -> None:
        """Log (V, 3) `points` in the world frame, for all times."""
        self._log_legend("world/map", legend)
        self._log_points("world/map", points, colour_indices, _MAP_POINT_RADIUS_M, static=True)

    def _log_legend(self, entity: str, legend: Legend) -> None:
        import rerun

        entries = list(zip(range(len(legend.names)), legend.names, legend.colours, strict=True))
        self._stream.log(entity, rerun.AnnotationContext(entries), static=True)

    def _log_points(
        self, entity: str, points: FloatArray, colour_indices: UInt8Array, radius: float, static: bool = False
    ) -> None:
        import rerun

        class_ids = colour_indices.astype(np.uint16)
        archetype = rerun.Points3D(points.astype(np.float32), class_ids=class_ids, radii=radius, show_labels=False)
        self._stream.log(entity, archetype, static=static)


@contextmanager
def create_recording(path: Path) -> Iterator[DriveRecording]:
    """Yield a recording that is created atomically at `path`. It starts no viewer and opens no connection."""
    import rerun

    with write_atomically(path) as temporary_path:
        stream = rerun.RecordingStream("lidar-seg")
        try:
            stream.save(temporary_path)
            stream.log("world", rerun.ViewCoordinates.RIGHT_HAND_Z_UP, static=True)
            yield DriveRecording(stream)
        finally:
            stream.disconnect()  # flushes and closes the file
