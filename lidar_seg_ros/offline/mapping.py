"""The map and the trajectory of a drive, as files."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from lidar_seg_ros.common.arrays import FloatArray, PointCloud
from lidar_seg_ros.inference.class_roles import build_filter_mask
from lidar_seg_ros.io.atomic_write import write_atomically
from lidar_seg_ros.io.point_cloud import get_fields, pack_columns
from lidar_seg_ros.io.scan_files import write_scan
from lidar_seg_ros.model.classes import PointClass
from lidar_seg_ros.offline.tracking import TrackedScan
from lidar_seg_ros.temporal.semantic_map import DEFAULT_VOXEL_SIZE_M, SemanticMap

_MAX_FLOAT32_COORDINATE_M = 8192.0  # below it, float32 resolves half a millimeter


def get_trajectory_path(map_path: Path) -> Path:
    return map_path.with_name(f"{map_path.name}.trajectory.txt")


class DriveMap:
    """Collects a drive's map and trajectory. Raises InputError for an invalid voxel size or an unknown class."""

    def __init__(
        self, classes: Sequence[PointClass], voxel_size: float | None = None, excluded_classes: Sequence[str] = ()
    ) -> None:
        build_filter_mask(excluded_classes, classes)  # validates the names before any scan is labeled
        self._map = SemanticMap(classes, DEFAULT_VOXEL_SIZE_M if voxel_size is None else voxel_size)
        self._excluded_classes = excluded_classes
        self._stamps_ns: list[int] = []
        self._poses: list[FloatArray] = []

    def add_scan(self, tracked: TrackedScan) -> None:
        self._map.add_scan(tracked.points, tracked.result, tracked.pose)
        self._stamps_ns.append(tracked.stamp_ns)
        self._poses.append(tracked.pose)

    def to_cloud(self) -> PointCloud:
        """Return the (1, V) voxels, with float64 coordinates in the fixed frame."""
        return self._map.to_cloud(self._excluded_classes)

    def write_files(self, map_path: Path) -> int:
        """Write the map in the format of the suffix, and the trajectory beside it. Return the voxel count."""
        cloud = _reduce_precision(self.to_cloud())
        with write_atomically(map_path) as temporary_path, write_atomically(get_trajectory_path(map_path)) as text_path:
            write_scan(cloud, temporary_path)
            text_path.write_text(self._format_trajectory())
        return cloud.size

    def _format_trajectory(self) -> str:
        """Return the poses in the TUM format."""
        from scipy.spatial.transform import Rotation

        poses = np.array(self._poses)
        rows = np.column_stack([poses[:, :3, 3], Rotation.from_matrix(poses[:, :3, :3]).as_quat()])
        return "# timestamp x y z qx qy qz qw\n" + "".join(
            f"{stamp_ns // 10**9}.{stamp_ns % 10**9:09} {' '.join(f'{value:.9f}' for value in row)}\n"
            for stamp_ns, row in zip(self._stamps_ns, rows.tolist(), strict=True)
        )


def _reduce_precision(cloud: PointCloud) -> PointCloud:
    """Return `cloud` with float32 coordinates, which PCL requires, unless that loses precision."""
    if max(abs(cloud[axis]).max(initial=0) for axis in "xyz") >= _MAX_FLOAT32_COORDINATE_M:
        return cloud
    columns = {name: cloud[name].reshape(-1) for name in get_fields(cloud)}
    return pack_columns(columns | {axis: columns[axis].astype(np.float32) for axis in "xyz"})[None]
