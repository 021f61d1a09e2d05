"""The mapping from data set labels to training targets.

A target is a set of classes. A coarse label, such as nuScenes' "manmade", is a partial label: any class of its set is
correct.
"""

import numpy as np

from lidar_seg_ros.common.arrays import BoolArray
from lidar_seg_ros.model.class_set import LABEL_SPACES, ClassSet
from lidar_seg_ros.training.data.scene import GLOBAL_CLASS_ID_COUNT, encode_class_ids

IGNORED_TARGET = -1


class TargetMapping:
    """Target n is the single class n for n < class count; the remaining targets are partial labels.

    Attributes:
        code_to_target: the target of each global class id, or IGNORED_TARGET.
        allowed: (target count, class count) bool, the classes of each target.
    """

    def __init__(self, class_set: ClassSet) -> None:
        class_count = len(class_set.classes)
        target_indices: dict[tuple[int, ...], int] = {(index,): index for index in range(class_count)}
        self.code_to_target = np.full(GLOBAL_CLASS_ID_COUNT, IGNORED_TARGET)
        for label_space in LABEL_SPACES:
            for raw_class_id, classes in class_set.get_training_targets(label_space).items():
                global_class_id = encode_class_ids(np.array(raw_class_id), label_space)
                self.code_to_target[global_class_id] = target_indices.setdefault(classes, len(target_indices))
        self.allowed: BoolArray = np.array([np.isin(np.arange(class_count), classes) for classes in target_indices])
