"""The nuScenes-lidarseg reader."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from lidar_seg_ros.common.config import read_yaml
from lidar_seg_ros.common.errors import InputError
from lidar_seg_ros.datasets.dataset import Dataset, ScanPaths, Split, check_file_sizes, is_in_split, read_scan_files
from lidar_seg_ros.datasets.ground_truth import LabeledScan
from lidar_seg_ros.io.scan_files import NUSCENES_POINT

_VALIDATION_SCENES_PATH = Path(__file__).with_name("nuscenes_val.yaml")
_CHUNK_BYTES = 1 << 22


class NuScenes(Dataset):
    label_space = "nuscenes"
    moving_class_ids = ()  # the labels do not encode motion

    @staticmethod
    def find_directory(root: Path) -> Path | None:
        """Return the directory of the JSON tables. v1.0-trainval is a superset of v1.0-mini and takes precedence."""
        candidates = (root / "v1.0-trainval", root / "v1.0-mini")
        return next((directory for directory in candidates if (directory / "lidarseg.json").is_file()), None)

    def __init__(self, table_directory: Path, split: Split) -> None:
        scene_numbers = read_yaml(_VALIDATION_SCENES_PATH, dict[str, list[int]])[table_directory.name]
        self.validation_sequences = {f"scene-{number:04}" for number in scene_numbers}
        self.frames = sorted(
            paths
            for paths in _list_labeled_scans(table_directory)
            if is_in_split(split, paths.sequence in self.validation_sequences)
        )
        for paths in self.frames:
            check_file_sizes(paths, NUSCENES_POINT.itemsize, bytes_per_label=1)

    def __getitem__(self, index: int) -> LabeledScan:
        cloud, labels = read_scan_files(self.frames[index], NUSCENES_POINT, "u1")
        return LabeledScan(cloud, labels.astype(np.uint16))

    def get_time_s(self, index: int) -> float | None:
        match = re.search(r"__(\d{16})\.pcd\.bin$", self.frames[index].scan)  # microseconds
        return int(match[1]) / 1e6 if match else None


def _list_labeled_scans(table_directory: Path) -> list[ScanPaths]:
    """Join the tables lidarseg, sample_data, sample and scene."""

    def read_mapping(table_name: str, key_column: str, value_column: str) -> dict[str, str]:
        rows = json.loads((table_directory / f"{table_name}.json").read_bytes())
        return {row[key_column]: row[value_column] for row in rows}

    root = table_directory.parent
    scans = []
    try:
        unmatched_label_files = read_mapping("lidarseg", "sample_data_token", "filename")
        scene_token_by_sample = read_mapping("sample", "token", "scene_token")
        scene_name_by_token = read_mapping("scene", "token", "name")
        for row in _iter_lidar_rows(table_directory / "sample_data.json"):
            if label_file := unmatched_label_files.pop(row["token"], None):
                scene_name = scene_name_by_token[scene_token_by_sample[row["sample_token"]]]
                scans.append(ScanPaths(scene_name, f"{root}/{row['filename']}", f"{root}/{label_file}"))
    except (KeyError, TypeError, ValueError) as error:
        raise InputError(f"{table_directory} does not contain valid nuScenes tables ({error!r})") from error
    if unmatched_label_files:
        raise InputError(
            f"{table_directory}/sample_data.json is truncated: "
            f"it has no rows for {len(unmatched_label_files)} label files"
        )
    return scans


def _iter_lidar_rows(path: Path) -> Iterator[dict[str, Any]]:
    """Parse only the LiDAR rows of sample_data.json, which exceeds 1 GB. Rows are flat, so braces delimit them."""
    with path.open("rb") as file:
        remainder = b""
        while chunk := file.read(_CHUNK_BYTES):
            text, _, remainder = (remainder + chunk).rpartition(b"}")
            text += b"}"
            row_stop = 0
            rows = []
            while (offset := text.find(b'.pcd.bin"', row_stop)) >= 0:
                row_stop = text.index(b"}", offset) + 1
                rows.append(text[text.rindex(b"{", 0, offset) : row_stop])
            yield from json.loads(b"[%b]" % b",".join(rows))
