"""The A2D2 reader. Points are labeled by projection into a camera's label image."""

import zlib
from pathlib import Path
from typing import Annotated, Literal
from zipfile import BadZipFile

import numpy as np
from numpy.lib.recfunctions import unstructured_to_structured
from PIL import Image
from pydantic import BaseModel, Field, StringConstraints

from lidar_seg_ros.common.arrays import FloatArray, IntArray
from lidar_seg_ros.common.config import read_json
from lidar_seg_ros.common.errors import InputError
from lidar_seg_ros.datasets.dataset import Dataset, ScanPaths, Split, get_file_size, is_in_split, list_file_stems
from lidar_seg_ros.datasets.ground_truth import LabeledScan
from lidar_seg_ros.io.scan_files import KITTI_POINT
from lidar_seg_ros.model.class_set import get_raw_classes

_CALIBRATION_FILE_NAME = "cams_lidars.json"
_VALIDATION_SCENE = "20180807_145028"  # xMUDA's test scene
_MatrixRow = tuple[float, float, float]
_CameraMatrix = tuple[_MatrixRow, _MatrixRow, _MatrixRow]
_HexColour = Annotated[str, StringConstraints(pattern="^#[0-9a-fA-F]{6}$")]


class Camera(BaseModel):
    undistorted_matrix: _CameraMatrix = Field(alias="CamMatrix")
    original_matrix: _CameraMatrix = Field(alias="CamMatrixOriginal")
    distortion: tuple[Annotated[list[float], Field(min_length=4, max_length=5)]] = Field(alias="Distortion")
    lens: Literal["Telecam", "Fisheye"] = Field(alias="Lens")
    resolution: tuple[int, int] = Field(alias="Resolution")

    def project_points(self, points: FloatArray) -> IntArray:
        """Project (N, 3) points to the (N, 2) columns and rows of the stored, distorted image.

        The result equals a nearest-neighbor lookup in the undistorted image. The pinhole projection reproduces the
        arrays `col` and `row`, which some scan files lack.
        """
        focal_length, center = _get_intrinsics(self.undistorted_matrix)
        original_focal_length, original_center = _get_intrinsics(self.original_matrix)
        max_pixel = np.array(self.resolution) - 1
        with np.errstate(divide="ignore", invalid="ignore"):
            projected = np.nan_to_num(center - focal_length * points[:, 1:] / points[:, :1])
        distorted = self._apply_distortion((projected.round().clip(0, max_pixel) - center) / focal_length)
        pixels: IntArray = (distorted * original_focal_length + original_center).round().clip(0, max_pixel).astype(int)
        return pixels

    def _apply_distortion(self, normalized: FloatArray) -> FloatArray:
        """Apply the equidistant or the Brown-Conrady lens model to (N, 2) normalized image coordinates."""
        squared_radius = (normalized**2).sum(axis=1, keepdims=True)
        distorted: FloatArray
        if self.lens == "Fisheye":
            radius = np.maximum(np.sqrt(squared_radius), 1e-9)
            angle = np.arctan(radius)
            distorted = normalized * angle * np.polyval([*self.distortion[0][3::-1], 1], angle**2) / radius
        else:
            k1, k2, p1, p2, k3 = (*self.distortion[0], 0)[:5]
            tangential = 2 * normalized * (normalized @ [[p2], [p1]]) + squared_radius * [p2, p1]
            distorted = normalized * np.polyval([k3, k2, k1, 1], squared_radius) + tangential
        return distorted


def _get_intrinsics(matrix: _CameraMatrix) -> tuple[FloatArray, FloatArray]:
    """Return (fx, fy) and (cx, cy), in pixels."""
    return np.diag(matrix)[:2], np.array(matrix)[:2, 2]


class _Calibration(BaseModel):
    cameras: dict[str, Camera]


class A2D2(Dataset):
    label_space = "a2d2"
    moving_class_ids = ()  # the labels do not encode motion

    @staticmethod
    def find_directory(root: Path) -> Path | None:
        """Return the directory that contains the scenes."""
        if (root / "class_list.json").is_file():
            return root
        return root / "camera_lidar_semantic" if (root / "camera_lidar_semantic").is_dir() else None

    def __init__(self, scenes_directory: Path, split: Split) -> None:
        calibration_path = scenes_directory / _CALIBRATION_FILE_NAME
        if not calibration_path.is_file():
            calibration_path = scenes_directory / ".." / _CALIBRATION_FILE_NAME
        get_file_size(str(calibration_path), "A2D2's sensor configuration, which is a separate download")
        self._cameras = read_json(calibration_path, _Calibration).cameras
        self._class_id_by_colour = _read_class_colours(scenes_directory / "class_list.json")
        self.validation_sequences = {_VALIDATION_SCENE}
        self.frames = []
        for scan_directory in sorted(scenes_directory.glob("*/lidar/cam_*")):
            scene_directory = scan_directory.parents[1]
            if not is_in_split(split, scene_directory.name in self.validation_sequences):
                continue
            if scan_directory.name.removeprefix("cam_") not in self._cameras:
                raise InputError(f"{calibration_path} has no entry for the camera of {scan_directory}")
            for stem in list_file_stems(scan_directory, ".npz"):
                scan_path = f"{scan_directory}/{stem}.npz"
                label_path = f"{scene_directory}/label/{scan_directory.name}/{stem.replace('_lidar_', '_label_')}.png"
                get_file_size(label_path, f"the labels of {scan_path}")
                self.frames.append(ScanPaths(scene_directory.name, scan_path, label_path))

    def __getitem__(self, index: int) -> LabeledScan:
        paths = self.frames[index]
        camera = self._cameras[Path(paths.scan).parent.name.removeprefix("cam_")]
        try:
            with np.load(paths.scan) as arrays:
                points = arrays["points"]
                cloud = unstructured_to_structured(np.column_stack([points, arrays["reflectance"]]), KITTI_POINT)[None]
        except (BadZipFile, EOFError, KeyError, TypeError, ValueError, zlib.error) as error:
            raise InputError(f"{paths.scan}: expected arrays of points and reflectance ({error!r})") from error
        try:
            with Image.open(paths.labels) as image:
                if image.size != camera.resolution:
                    raise InputError(f"{paths.labels} has {image.size} pixels: expected {camera.resolution}")
                label_image = np.asarray(image.convert("RGB"))
        except (OSError, SyntaxError) as error:
            raise InputError(f"{paths.labels} is not a readable label image: {error}") from error
        columns, rows = camera.project_points(points).T
        packed_colours = label_image[rows, columns] @ np.array([1 << 16, 1 << 8, 1])
        unique_colours, point_to_colour = np.unique(packed_colours, return_inverse=True)
        if unknown_colours := set(unique_colours.tolist()) - self._class_id_by_colour.keys():
            raise InputError(
                f"{paths.labels} has the colour #{min(unknown_colours):06x}: expected one of class_list.json"
            )
        class_ids = np.array([self._class_id_by_colour[colour] for colour in unique_colours], np.uint16)
        return LabeledScan(cloud, class_ids[point_to_colour])


def _read_class_colours(path: Path) -> dict[int, int]:
    """Read class_list.json as a mapping from 0xRRGGBB to the raw class id."""
    get_file_size(str(path), "the colours of A2D2's classes")
    class_id_by_name = {name: class_id for class_id, name in get_raw_classes("a2d2").items()}
    name_by_colour = read_json(path, dict[_HexColour, str])
    if unknown_names := set(name_by_colour.values()) - class_id_by_name.keys():
        raise InputError(
            f"{path} has the unknown class {min(unknown_names)!r}: "
            f"expected one of A2D2's {len(class_id_by_name)} published classes"
        )
    return {int(colour[1:], 16): class_id_by_name[name] for colour, name in name_by_colour.items()}
