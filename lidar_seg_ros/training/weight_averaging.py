"""Weight interpolation between two networks, and the BatchNorm statistics of the result."""

from collections.abc import Callable, Iterable
from typing import TypeVar

import torch
from torch import Tensor, nn

Item = TypeVar("Item")


def list_float_tensors(network: nn.Module) -> list[Tensor]:
    """Return the detached parameters and BatchNorm statistics, which share memory with `network`."""
    return [tensor for tensor in network.state_dict().values() if tensor.is_floating_point()]


@torch.no_grad()
def interpolate_weights(network: nn.Module, other: nn.Module, other_weight: float) -> None:
    """Set the parameters of `network` to (1 - other_weight) * network + other_weight * other."""
    for parameter, other_parameter in zip(network.parameters(), other.parameters(), strict=True):
        parameter.lerp_(other_parameter, other_weight)


@torch.no_grad()
def update_batch_norm_stats(network: nn.Module, forward: Callable[[Item], object], items: Iterable[Item]) -> None:
    """Replace the BatchNorm statistics by their mean over one `forward` pass for each item."""
    norms = [module for module in network.modules() if isinstance(module, nn.BatchNorm1d)]
    network.train()
    for item_count, item in enumerate(items, 1):
        for norm in norms:
            norm.momentum = 1 / item_count
        forward(item)
    network.eval()
