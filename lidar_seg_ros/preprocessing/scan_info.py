"""Diagnostics on the sensor and its mounting, estimated from one cloud."""

import numpy as np
from numpy.typing import ArrayLike

from lidar_seg_ros.common.arrays import PointCloud
from lidar_seg_ros.preprocessing.filtered_scan import FilteredScan
from lidar_seg_ros.preprocessing.ground import GroundPlane
from lidar_seg_ros.preprocessing.mounting import parse_up, parse_vector
from lidar_seg_ros.sensor.layouts import identify_sensors


class ScanInfo:
    """Describes one cloud.

    `up` and `origin` are as for `Preprocessor.process_scan`. A `ground` that was found for this cloud replaces both,
    and is described as it is.

    Attributes:
        points: the (V, 3) offsets of the valid returns from the sensor.
        ground: None if there is no valid return.
        warnings: why the ground that was fitted here may be wrong.
    """

    def __init__(
        self,
        cloud: PointCloud,
        up: ArrayLike | None = None,
        origin: ArrayLike | None = None,
        ground: GroundPlane | None = None,
    ) -> None:
        origin = origin if ground is None else ground.origin
        self._scan = FilteredScan.from_cloud(cloud, None if origin is None else parse_vector("origin", origin, 3))
        self.warnings: tuple[str, ...] = ()
        if ground is not None:
            self._scan.ground = ground
        elif not self._scan.is_empty:
            ground, self.warnings = self._scan.fit_ground(None if up is None else parse_up(up))
        self.ground = ground
        self.points = self._scan.points

    def get_diagnostic_values(self) -> dict[str, str]:
        """Return descriptions under the keys "beams", "sensor" and "ground"."""
        values = {
            "beams": "none found: solid-state, merged, or not in the sensor's frame",
            "sensor": "unknown",
            "ground": "none found" if self.ground is None else _describe_ground(self.ground),
        }
        if not self._scan.is_empty and (beams := self._scan.find_beams()):
            elevations = beams.elevations
            values["beams"] = f"{len(elevations)}, from {elevations[0]:.1f} to {elevations[-1]:.1f} degrees"
            values["sensor"] = " or ".join(identify_sensors(elevations)) or values["sensor"]
        return values


def _describe_ground(ground: GroundPlane) -> str:
    if not ground.is_measured:
        return "none found"
    tilt = f"tilted by {ground.tilt:.1f} degrees"
    if ground.is_origin_approximate:
        return f"{tilt}; height unknown, because the sensor's position is approximate"
    position = ", ".join(f"{coordinate + 0:.1f}" for coordinate in np.round(ground.origin, 1))
    return f"{ground.height:.2f} m below the {f'sensor at ({position})' if ground.origin.any() else 'origin'}, {tilt}"
