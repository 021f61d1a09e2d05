"""Ground truth stored in the fields of a point cloud."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from lidar_seg_ros.common.arrays import IntArray, PointCloud
from lidar_seg_ros.common.class_ids import ClassId
from lidar_seg_ros.common.errors import InputError
from lidar_seg_ros.io.point_cloud import get_fields, is_labeled
from lidar_seg_ros.model.class_set import LabelSpace

# The field name encodes the label space, which therefore survives any tool that forwards the cloud.
TRUTH_FIELD_NAMES: dict[LabelSpace, str] = {
    "semantickitti": "truth",
    "nuscenes": "truth_nuscenes",
    "a2d2": "truth_a2d2",
}
PREDICTED_TRUTH_DATA = {"lidar_seg_truth": "predictions"}  # in the custom_data of a bag whose truth a model made
INSTANCE_FIELD_NAME = "instance"
INSTANCE_SHIFT_BITS = 16  # a `.label` value is instance_id << 16 | class_id


class LabeledScan(NamedTuple):
    cloud: PointCloud
    class_ids: IntArray  # (N,) uint16 raw class ids
    instance_ids: IntArray | None = None  # (N,) uint16 instance ids, if the data set has them


@dataclass(frozen=True)
class GroundTruthField:
    name: str
    label_space: LabelSpace

    @classmethod
    def find_in_cloud(cls, cloud: PointCloud, requested_name: str | None = None) -> "GroundTruthField | None":
        """Return the field `requested_name`, else one of `TRUTH_FIELD_NAMES`, else a third-party `label` field.

        Third-party fields are interpreted like SemanticKITTI's `.label` files.

        Raises:
            InputError: the requested field is missing or holds predictions.
        """
        fields = get_fields(cloud)
        label_space_by_name = {name: label_space for label_space, name in TRUTH_FIELD_NAMES.items()}
        if requested_name is not None and requested_name not in fields:
            raise InputError(f"the clouds have no field {requested_name!r}: expected one of {', '.join(fields)}")
        candidates = (*label_space_by_name, _resolve_field_name("label", cloud))
        name = requested_name or next((candidate for candidate in candidates if candidate in fields), None)
        if name == "label" and is_labeled(cloud):
            raise InputError("the field 'label' holds a model's predictions, not ground truth")
        return None if name is None else cls(name, label_space_by_name.get(name, "semantickitti"))

    def read_labels(self, cloud: PointCloud) -> LabeledScan:
        """Raise InputError if the field is missing, is not scalar or holds a value that is not a uint32."""
        fields = get_fields(cloud)
        name = _resolve_field_name(self.name, cloud)
        if name not in fields or fields[name][0].shape:
            raise InputError(f"expected one class id for each point in the field {name!r}")
        values = cloud[name].reshape(-1)
        with np.errstate(invalid="ignore"):
            labels = values.astype(np.uint32)
        # Drivers fill the float fields of a missing return with NaN.
        nan_mask = np.isnan(values)
        labels[nan_mask] = ClassId.UNLABELED
        if (invalid_mask := (labels != values) & ~nan_mask).any():
            raise InputError(f"expected class ids in the field {name!r}, got {values[invalid_mask][0]}")
        if self.name == TRUTH_FIELD_NAMES["semantickitti"] and INSTANCE_FIELD_NAME in fields:
            instance_ids = cloud[INSTANCE_FIELD_NAME].reshape(-1)
        else:
            instance_ids = labels >> INSTANCE_SHIFT_BITS
        return LabeledScan(cloud, labels.astype(np.uint16), instance_ids.astype(np.uint16))


def _resolve_field_name(name: str, cloud: PointCloud) -> str:
    """Labeling renames an existing `label` field to `input_label`."""
    return "input_label" if name == "label" and is_labeled(cloud) else name
