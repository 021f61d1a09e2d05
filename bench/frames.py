"""Label agreement between frames, ground errors in side-facing crops, and warnings on unaltered outdoor scans.

usage: python -m bench.frames DATA_ROOT

DATA_ROOT contains semantickitti/, nuscenes/ and recordings/.
"""

import argparse
from pathlib import Path

import numpy as np

from bench.timing import print_table
from lidar_seg_ros import Segmenter
from lidar_seg_ros.common.geometry import make_leveling_rotation, make_z_rotation
from lidar_seg_ros.datasets import open_dataset
from lidar_seg_ros.io.point_cloud import get_positions, get_rings
from lidar_seg_ros.io.scan_source import open_scan_source
from lidar_seg_ros.model.class_set import ClassSet

OUTDOOR_RECORDINGS = {
    "HDL-32E": "hdl32e_rust-lidar-utils/decoded_mcap",
    "VLP-16": "vlp16_rust-lidar-utils/decoded_db3",
    "VLP-32C": "vlp32c_libbeam/wrapped.bag",
    "VLS-128": "vls128_nebula/decoded_mcap",
    "Velodynes, merged": "velodyne-concat_pydtk/records.bag",
    "OS0-32": "os0-32_ouster-sdk/decoded_mcap",
    "OS1-32": "os1-32_ouster-sdk/decoded_mcap",
    "OS1-128": "os1-128_ouster-sdk/decoded_mcap",
    "Pandar64": "pandar64_opencalib/wrapped_mcap",
    "PandarQT, tilted": "pandarqt-tilted_opencalib/left.pcd",
    "Livox": "livox_g3reg/wrapped_mcap",
}
# Name: directory, azimuth of the driving direction in degrees, and the stride that selects the scans to crop.
DATASETS = {"SemanticKITTI": ("semantickitti", 0, 2), "nuScenes": ("nuscenes", 90, 4)}
_ODOMETRY_ROTATION = make_leveling_rotation(np.array([0.05, 0, np.sqrt(1 - 0.05**2)])) @ make_z_rotation(0.7)[:, :3]
# A point p becomes rotation @ p + translation, in float64.
FRAMES = {
    "shifted 10 cm": (np.eye(3), 0.1),  # the model's sensitivity to its voxel grid, as a reference
    "inverted": (np.diag([1, -1, -1]), 0),
    "rolled": (np.array([[1, 0, 0], [0, 0, -1], [0, 1, 0]]), 0),
    "pitched": (np.array([[0, 0, 1], [0, 1, 0], [-1, 0, 0]]), 0),
    "optical": (np.array([[0, -1, 0], [0, 0, -1], [1, 0, 0]]), 0),
    "odometry": (_ODOMETRY_ROTATION, np.array([100, -40, 5])),
    "UTM": (np.eye(3), np.array([456789.12, 5428765.43, 115.6])),
}
CROP_HALF_WIDTH_DEG = 35
CROP_MIN_ELEVATION_DEG = -12.5
MAX_HEIGHT_ERROR_M = 1
MAX_TILT_ERROR_DEG = 10


def measure_agreement(segmenter, cloud):
    """Return for each frame the percentage of the upright scan's valid returns that keep their common6 label."""
    to_common = ClassSet("common6").map_predictions(segmenter.class_names)
    points, ring = get_positions(cloud), get_rings(cloud)
    expected = segmenter.segment(points, ring).labels
    percentages = []
    for rotation, translation in FRAMES.values():
        actual = segmenter.segment(points.astype(np.float64) @ rotation.T + translation, ring).labels
        percentages.append(100 * np.mean((to_common[actual] == to_common[expected])[expected > 0]))
    return percentages


def is_crop_wrong(preprocessor, points, expected, azimuth_deg):
    """Whether the ground of the crop that faces `azimuth_deg` is far from the whole scan's, `expected`."""
    x, y, z = points.T
    is_in_view = abs((np.degrees(np.arctan2(y, x)) - azimuth_deg + 180) % 360 - 180) < CROP_HALF_WIDTH_DEG
    is_in_view &= np.degrees(np.arctan2(z, np.hypot(x, y))) > CROP_MIN_ELEVATION_DEG
    actual = preprocessor.process_scan(points[is_in_view]).ground
    is_tilted = actual.normal @ expected.normal < np.cos(np.radians(MAX_TILT_ERROR_DEG))
    return bool(is_tilted or abs(actual.height - expected.height) > MAX_HEIGHT_ERROR_M)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("root", type=Path)
    parser.add_argument("--model")
    parser.add_argument("--scans", type=int, default=4, help="maximum scan count of each sensor for the agreement")
    arguments = parser.parse_args()
    segmenter = Segmenter(arguments.model)
    preprocessor = segmenter.preprocessor

    clouds_by_sensor = {}
    crop_errors = []
    for name, (directory, forward_deg, stride) in DATASETS.items():
        dataset = open_dataset(arguments.root / directory, "all")
        clouds_by_sensor[name] = clouds = [dataset[index][0] for index in range(len(dataset))]
        for points in map(get_positions, clouds[::stride]):
            ground = preprocessor.process_scan(points).ground
            crop_errors += [is_crop_wrong(preprocessor, points, ground, forward_deg + side) for side in (-90, 90)]
    for name, path in OUTDOOR_RECORDINGS.items():
        source = open_scan_source(arguments.root / "recordings" / path)
        clouds_by_sensor[name] = [scan.cloud for _, scan in source.enumerate_scans()]

    rows = []
    for name, clouds in clouds_by_sensor.items():
        selected = clouds[:: -(-len(clouds) // arguments.scans)]
        warned = [bool(preprocessor.process_scan(get_positions(cloud), get_rings(cloud)).warnings) for cloud in clouds]
        agreement = np.min([measure_agreement(segmenter, cloud) for cloud in selected], axis=0)
        rows.append([name, *agreement, f"{sum(warned)} of {len(warned)}"])
    print("Percentage of common6 labels that equal the upright ones, in the worst scan")
    print_table(rows, ["Sensor", *FRAMES, "Scans with a warning"])
    print(f"Side-facing crops with a wrong ground: {sum(crop_errors)} of {len(crop_errors)}")


if __name__ == "__main__":
    main()
