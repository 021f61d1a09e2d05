"""The colours of points, by class, confidence or obstacle status."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from lidar_seg_ros.common.arrays import FloatArray, UInt8Array
from lidar_seg_ros.model.classes import Colour, PointClass

# From red for the lowest confidence to blue for the highest, which stays distinct with red-green colour blindness.
_CONFIDENCE_COLOURS = ((255, 60, 40), (255, 150, 50), (255, 235, 130), (170, 220, 235), (60, 120, 215))
_CONFIDENCE_EDGES = (0.0, 0.5, 0.7, 0.85, 0.95, 1.0)
_UNLABELED_COLOUR = (128, 128, 128)


class Legend(NamedTuple):
    """The meaning of each colour index. Index 0 is for points without a label."""

    names: Sequence[str]
    colours: Sequence[Colour]

    @classmethod
    def from_classes(cls, classes: Sequence[PointClass]) -> "Legend":
        return cls([point_class.name for point_class in classes], [point_class.colour for point_class in classes])

    @property
    def palette(self) -> UInt8Array:
        """(len(names), 3) RGB."""
        return np.array(self.colours, np.uint8)


CONFIDENCE_LEGEND = Legend(
    ["unlabeled", *map("{:g} to {:g}".format, _CONFIDENCE_EDGES[:-1], _CONFIDENCE_EDGES[1:])],
    [_UNLABELED_COLOUR, *_CONFIDENCE_COLOURS],
)
OBSTACLE_LEGEND = Legend(["no obstacle", "obstacle"], [(70, 110, 140), (255, 140, 30)])


def bin_confidence(confidence: FloatArray) -> UInt8Array:
    """Return the (N,) indices into `CONFIDENCE_LEGEND` of (N,) `confidence`, which is 0 for unlabeled points."""
    return np.searchsorted(_CONFIDENCE_EDGES[:-1], np.nan_to_num(confidence)).astype(np.uint8)
