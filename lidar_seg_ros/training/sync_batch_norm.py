"""BatchNorm over the voxels of all ranks. torch's SyncBatchNorm does not run on the CPU."""

import torch
from torch import Tensor, nn

from lidar_seg_ros.common.distributed import all_reduce_sum, get_world_size


def convert_sync_batch_norm(network: nn.Module) -> None:
    """Synchronize every BatchNorm1d of `network`, if there is more than one rank."""
    for module in network.modules():
        if get_world_size() > 1 and isinstance(module, nn.BatchNorm1d):
            module.__class__ = _SyncBatchNorm


class _SyncBatchNorm(nn.BatchNorm1d):
    running_mean: Tensor
    running_var: Tensor
    num_batches_tracked: Tensor
    momentum: float

    def forward(self, input: Tensor) -> Tensor:
        if not self.training:
            return super().forward(input)
        rows = input.float()
        local_moments = torch.stack([torch.full_like(rows[0], len(rows)), rows.sum(0), rows.square().sum(0)])
        row_count, sums, square_sums = all_reduce_sum(local_moments)
        mean = sums / row_count
        variance = (square_sums / row_count - mean.square()).clamp(min=0)
        with torch.no_grad():
            self.running_mean.lerp_(mean, self.momentum)
            self.running_var.lerp_(variance * row_count / (row_count - 1), self.momentum)
            self.num_batches_tracked += 1
        scale = self.weight * (variance + self.eps).rsqrt()
        return torch.addcmul(self.bias - mean * scale, rows, scale).to(input.dtype)
