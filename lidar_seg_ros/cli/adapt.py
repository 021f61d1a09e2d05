"""lidar-seg adapt"""

from argparse import Namespace
from collections.abc import Iterator

import numpy as np
from scipy.spatial.transform import Rotation

from lidar_seg_ros.cli.options import create_segmenter, get_source_options
from lidar_seg_ros.common.arrays import PointCloud
from lidar_seg_ros.common.errors import InputError, prefix_errors
from lidar_seg_ros.inference.labeling import get_model_input
from lidar_seg_ros.inference.segmenter import Segmenter
from lidar_seg_ros.io.atomic_write import write_atomically
from lidar_seg_ros.io.point_cloud import get_rings, select_model_inputs
from lidar_seg_ros.io.scan_source import ScanSource, StampedCloud, open_scan_source
from lidar_seg_ros.model.serialization import save_model
from lidar_seg_ros.training.adaptation import DEFAULT_STEP_COUNT, MAX_SCAN_COUNT, adapt, select_network_inputs
from lidar_seg_ros.training.trainer import check_backend_trainable


def run(arguments: Namespace) -> None:
    step_count = DEFAULT_STEP_COUNT if arguments.steps is None else arguments.steps
    if step_count < 1:
        raise InputError(f"--steps must be 1 or more, got {step_count}")
    # Entered first, so that an unwritable output fails before training starts.
    with write_atomically(arguments.output) as temporary_path:
        segmenter = create_segmenter(arguments)
        check_backend_trainable(segmenter.backend)
        source = open_scan_source(arguments.input, arguments.topic, options=get_source_options(arguments))
        clouds = list(_iter_training_clouds(segmenter, source))
        save_model(adapt(segmenter, clouds, step_count), temporary_path)
    print(f"wrote {arguments.output}: use it with --model, or as the node's parameter model")


def _select_scan_indices(scan_count: int) -> list[int]:
    """Return at most MAX_SCAN_COUNT evenly spaced indices, ascending."""
    return sorted(set(np.linspace(0, scan_count - 1, MAX_SCAN_COUNT).round().astype(int).tolist()))


def _iter_training_clouds(segmenter: Segmenter, source: ScanSource) -> Iterator[PointCloud]:
    for scan in source.read(_select_scan_indices(len(source)), skip_malformed=True):
        try:
            with prefix_errors(scan.name):
                yield select_network_inputs(segmenter, _align_cloud(segmenter, scan))
        except InputError as error:
            source.handle_invalid_scan(error)


def _align_cloud(segmenter: Segmenter, scan: StampedCloud) -> PointCloud:
    """Return the cloud with its sensor at the origin and a given `up` along z, since training takes neither."""
    points = get_model_input(segmenter, scan.cloud)
    result = segmenter.preprocessor.process_scan(points, get_rings(scan.cloud), up=scan.up, origin=scan.origin)
    if result is None or (scan.up is None and not result.ground.origin.any()):
        return scan.cloud
    valid_mask = np.zeros(len(points), np.bool_)
    valid_mask[result.valid_indices] = True
    offsets = points[valid_mask, :3] - result.ground.origin
    if scan.up is not None:
        offsets = Rotation.align_vectors([[0, 0, 1]], [scan.up])[0].apply(offsets)
    cloud = select_model_inputs(scan.cloud, valid_mask)
    cloud["x"], cloud["y"], cloud["z"] = offsets.T
    return cloud
