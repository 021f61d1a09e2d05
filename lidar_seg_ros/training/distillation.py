"""Knowledge distillation: the student matches a fixed teacher's class probabilities on every voxel."""

from copy import deepcopy

import torch
from torch import Tensor

from lidar_seg_ros.common.distributed import all_reduce_sum
from lidar_seg_ros.common.errors import InputError
from lidar_seg_ros.model.network import UNet
from lidar_seg_ros.model.serialization import Model, ModelConfig


def prepare_teacher(teacher: Model, student_config: ModelConfig, device: torch.device) -> UNet:
    """Return the teacher's network in evaluation mode. Raises InputError if it is incompatible with the student."""
    expected, actual = (
        (config.preprocessing.features, [point_class.name for point_class in config.classes])
        for config in (student_config, teacher.config)
    )
    if actual != expected:
        raise InputError(f"teacher must have the recipe's features and classes {expected}, got {actual}")
    return deepcopy(teacher.network).to(device).eval()


def compute_distillation_loss(student_logits: Tensor, teacher_logits: Tensor) -> Tensor:
    """Return this rank's contribution to the mean KL divergence over the (voxels, classes) logits of all ranks."""
    log_probabilities = student_logits.log_softmax(dim=1), teacher_logits.log_softmax(dim=1)
    divergence = torch.nn.functional.kl_div(*log_probabilities, reduction="sum", log_target=True)
    return divergence / all_reduce_sum(student_logits.new_full((), len(student_logits)))
