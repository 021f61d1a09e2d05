"""Labeling of structured clouds, for both the node and the commands."""

import logging
import re

import numpy as np

from lidar_seg_ros.common.arrays import FloatArray, PointCloud
from lidar_seg_ros.inference.result import Segmentation
from lidar_seg_ros.inference.segmenter import Segmenter
from lidar_seg_ros.io.point_cloud import append_labels, get_intensity, get_precise_positions, get_rings, select_points

logger = logging.getLogger(__name__)

_NUMBER_LIST = re.compile(r"-?\d[-\d.,e+ ]*")


def get_model_input(segmenter: Segmenter, cloud: PointCloud) -> FloatArray:
    """Return the (N, 3) positions of `cloud` in row-major order, or (N, 4) with intensity if the model uses it."""
    points = get_precise_positions(cloud)
    if segmenter.uses_intensity and (intensity := get_intensity(cloud)) is not None:
        return np.column_stack([points, intensity])
    return points


def segment_cloud(segmenter: Segmenter, cloud: PointCloud) -> Segmentation:
    """Segment `cloud` in row-major order, with its ring field and, if the model uses it, its intensity."""
    return segmenter.segment(get_model_input(segmenter, cloud), get_rings(cloud))


class CloudLabeler:
    """Appends `label`, `confidence` and `rgb` to clouds. With `kept_only`, it drops the points that were not kept."""

    def __init__(self, segmenter: Segmenter, kept_only: bool) -> None:
        self.segmenter = segmenter
        self.kept_only = kept_only
        self._logged_templates: set[str] = set()

    def __call__(self, cloud: PointCloud) -> PointCloud:
        return self.apply_result(cloud, self.segment_cloud(cloud))

    def segment_cloud(self, cloud: PointCloud) -> Segmentation:
        result = segment_cloud(self.segmenter, cloud)
        self.log_warnings(result)
        return result

    def log_warnings(self, result: Segmentation) -> None:
        """Log a warning for each cloud without valid returns, and once for each kind of other warning."""
        if result.ground is None:
            logger.warning(f"a cloud of {len(result.labels)} points has no valid returns to label")
        warnings = list(result.warnings)
        if result.missing_beams:
            elevations = ", ".join(f"{elevation:g}" for elevation in result.missing_beams)
            warnings.append(
                f"the scan cannot supply {len(result.missing_beams)} beams of the layout, at {elevations} degrees"
            )
        for warning in warnings:
            template = _NUMBER_LIST.sub("", warning)  # the measured values differ from scan to scan
            if template not in self._logged_templates:
                self._logged_templates.add(template)
                logger.warning(warning)

    def apply_result(self, cloud: PointCloud, result: Segmentation) -> PointCloud:
        labeled_cloud = append_labels(cloud, result.labels, result.confidence, self.segmenter.class_colours)
        return select_points(labeled_cloud, result.kept) if self.kept_only else labeled_cloud
