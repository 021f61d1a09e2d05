"""The poses and times of one sequence directory in KITTI's layout."""

import logging
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path

import numpy as np

from lidar_seg_ros.common.arrays import FloatArray
from lidar_seg_ros.common.errors import InputError

logger = logging.getLogger(__name__)

SCAN_DIRECTORY_NAME = "velodyne"
SCAN_PERIOD_S = 0.1  # of a sequence without times
_MIN_TRAVEL_M = 0.5  # below it, the direction of travel may be noise


class KittiSequence:
    """Reads poses.txt and times.txt on first use. Their line number is the number in a scan's file name."""

    def __init__(self, directory: Path) -> None:
        self.directory = directory

    def get_pose(self, scan_path: Path) -> FloatArray | None:
        """Return the (4, 4) transform from the scan's frame to the sequence's frame, or None if it is unknown."""
        if self._poses is None or not scan_path.stem.isdecimal():
            return None
        if int(scan_path.stem) >= len(self._poses):
            raise InputError(f"{self.directory}/poses.txt has {len(self._poses)} lines: none for {scan_path}")
        pose: FloatArray = self._poses[int(scan_path.stem)]
        return pose

    def get_time_s(self, scan_path: Path) -> float | None:
        """Return the scan's time in seconds, or None if its file name is not a frame number."""
        if not scan_path.stem.isdecimal():
            return None
        frame_number = int(scan_path.stem)
        if self._times_s is None:
            return frame_number * SCAN_PERIOD_S
        if frame_number >= len(self._times_s):
            raise InputError(f"{self.directory}/times.txt has {len(self._times_s)} lines: none for {scan_path}")
        return float(self._times_s[frame_number])

    @cached_property
    def _poses(self) -> FloatArray | None:
        return read_poses(self.directory)

    @cached_property
    def _times_s(self) -> FloatArray | None:
        if not (path := self.directory / "times.txt").is_file():
            return None
        try:
            return np.asarray_chkfinite(np.loadtxt(path, encoding="utf-8-sig", ndmin=2, usecols=-1)[:, 0])
        except ValueError as error:
            raise InputError(f"{path}: expected a time in seconds on each line ({error})") from error


def read_poses(directory: Path) -> FloatArray | None:
    """Return the (N, 4, 4) LiDAR poses, or None if they are missing or all equal (placeholders for labeling tools).

    With a calib.txt, poses.txt holds the poses of the camera that `Tr` transforms to. Without, it holds the LiDAR's.
    """
    if not (directory / "poses.txt").is_file():
        return None
    has_calibration = (directory / "calib.txt").is_file()
    try:
        poses = _parse_transforms(np.loadtxt(directory / "poses.txt", encoding="utf-8-sig", ndmin=2))
        if (poses == poses[:1]).all():
            return None
        if has_calibration:
            lines = (directory / "calib.txt").read_text("utf-8-sig").splitlines()
            calibration = {key.strip(): values for key, _, values in (line.partition(":") for line in lines)}
            lidar_to_camera = _parse_transforms(np.array([calibration["Tr"].split()], float))
            poses = np.linalg.inv(lidar_to_camera) @ poses @ lidar_to_camera
    except (KeyError, ValueError) as error:
        raise InputError(
            f"{directory}: expected a 3 x 4 pose on each line of poses.txt, and after Tr: in calib.txt ({error!r})"
        ) from error
    if not has_calibration and _is_moving_along_z(poses):
        logger.warning(f"ignored {directory}/poses.txt: it moves along z, as a camera does, and calib.txt is missing")
        return None
    return poses


def write_poses(directory: Path, poses: Sequence[FloatArray], times_s: Sequence[float]) -> None:
    """Write the (4, 4) LiDAR `poses`, the times, and an identity calibration, which labeling tools require."""
    identity = "1 0 0 0 0 1 0 0 0 0 1 0"
    (directory / "calib.txt").write_text("".join(f"{key}: {identity}\n" for key in ("P0", "P1", "P2", "P3", "Tr")))
    np.savetxt(directory / "poses.txt", np.array(poses)[:, :3].reshape(-1, 12).round(9) + 0.0, "%.12g")
    np.savetxt(directory / "times.txt", times_s, "%.9f")


def _is_moving_along_z(poses: FloatArray) -> bool:
    """Return whether z is the axis of the moving frame along which the (N, 4, 4) `poses` travel farthest."""
    travel_m = abs(np.einsum("nji,nj->ni", poses[:-1, :3, :3], np.diff(poses[:, :3, 3], axis=0))).sum(axis=0)
    return bool(travel_m[2] > max(*travel_m[:2], _MIN_TRAVEL_M))


def _parse_transforms(values: FloatArray) -> FloatArray:
    """Convert (N, 12) row-major rigid transforms to (N, 4, 4). Raise ValueError for any other input."""
    transforms = np.asarray_chkfinite(values).reshape(len(values), 3, 4)
    if not np.allclose(np.linalg.det(transforms[:, :, :3]), 1, atol=0.1):
        raise ValueError("not a rotation")
    return np.concatenate([transforms, np.broadcast_to([0, 0, 0, 1], (len(transforms), 1, 4))], axis=1)
