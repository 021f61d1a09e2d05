"""Conversion of torch tensors to the arrays that the kernels take."""

import torch
from torch import Tensor

from lidar_seg_ros.common.arrays import FeatureArray


def view_as_array(values: Tensor) -> FeatureArray:
    """View a tensor as an array, in which bfloat16 is uint16."""
    values = values.detach()
    return (values.view(torch.uint16) if values.dtype == torch.bfloat16 else values).numpy()


def pad_to_multiple(values: Tensor, multiple: int, fill_value: float = 0, axis: int = -1) -> Tensor:
    if padding := -values.shape[axis] % multiple:
        values = torch.nn.functional.pad(values.movedim(axis, -1), (0, padding), value=fill_value).movedim(-1, axis)
    return values
