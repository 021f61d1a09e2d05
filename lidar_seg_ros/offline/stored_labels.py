"""The classes that the `label` field of an already labeled cloud indexes."""

import logging

import numpy as np

from lidar_seg_ros.common.arrays import PointCloud, UInt8Array
from lidar_seg_ros.common.errors import InputError
from lidar_seg_ros.io.scan_source import ScanSource
from lidar_seg_ros.model.classes import STANDARD_CLASSES, Colour, PointClass
from lidar_seg_ros.model.serialization import load_model

logger = logging.getLogger(__name__)

# The other colours with which a released model has written a class.
_RELEASED_COLOURS: dict[str, list[Colour]] = {
    point_class.name: [point_class.colour] for point_class in STANDARD_CLASSES
}
_RELEASED_COLOURS["bicyclist"].append((255, 40, 200))  # up to 0.3.0
_REMEDY = "pass the model that labeled it with --model"


class StoredLabels:
    """Reads labels with the classes that `source` records, or else with those of `model`, if `rgb` confirms them.

    Scan files, recordings of the node's output and the bags of release 0.3.0 record no classes.
    """

    def __init__(self, source: ScanSource, model: str | None) -> None:
        recorded_classes = source.find_model_classes()
        self._is_recorded = recorded_classes is not None
        if recorded_classes is None:
            self.classes = load_model(model).config.classes
            return
        self.classes = tuple(PointClass(**point_class._asdict()) for point_class in recorded_classes)
        if model is not None and _list_names(load_model(model).config.classes) != _list_names(self.classes):
            logger.warning(
                f"{source.path} records other classes than those of --model {model}: using the recorded ones"
            )

    def read_labels(self, cloud: PointCloud) -> UInt8Array:
        """Return the (N,) indices into `classes`. Raises InputError if a model with other classes labeled `cloud`."""
        labels: UInt8Array = cloud["label"].reshape(-1)
        if labels.max(initial=0) >= len(self.classes):
            raise InputError(
                f"the scan has the label {labels.max()}, but expected at most {len(self.classes) - 1}"
                + ("" if self._is_recorded else f": {_REMEDY}")
            )
        if not self._is_recorded:
            self._check_colours(labels, cloud)
        return labels

    def _check_colours(self, labels: UInt8Array, cloud: PointCloud) -> None:
        dtype = cloud.dtype["rgb"]
        if dtype.itemsize != 4 or dtype.shape:
            raise InputError(f"expected a packed 4-byte colour in the field 'rgb', got {dtype}")
        colours = cloud["rgb"].reshape(-1).view(f"{dtype.byteorder}u4") & 0xFFFFFF  # PCL sets the alpha byte
        palette = np.array([point_class.colour for point_class in self.classes]) @ [1 << 16, 1 << 8, 1]
        differing_mask = (palette.take(labels) != colours) & (labels > 0)
        for key in np.unique(labels[differing_mask].astype(np.int64) << 24 | colours[differing_mask]).tolist():
            label, *colour = key.to_bytes(4, "big")
            point_class = self.classes[label]
            accepted_colours = _RELEASED_COLOURS.get(point_class.name, [])
            if point_class.colour not in accepted_colours or tuple(colour) not in accepted_colours:
                raise InputError(
                    f"a model with other classes labeled the scan: label {label} has the colour {tuple(colour)}, "
                    f"expected {point_class.colour} for {point_class.name}; {_REMEDY}"
                )


def _list_names(classes: tuple[PointClass, ...]) -> list[str]:
    return [point_class.name for point_class in classes]
