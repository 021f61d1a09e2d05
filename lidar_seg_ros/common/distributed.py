"""Collectives over the processes that torchrun starts. Without torchrun they reduce to the single-process case."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

import numba
import torch
import torch.distributed as dist
from torch import Tensor, nn

from lidar_seg_ros.common.jit import get_thread_count

Value = TypeVar("Value")


@contextmanager
def join_process_group(device: torch.device) -> Iterator[str]:
    """Initialize the process group under torchrun and yield the device of this rank.

    `device` is that of the selected back end. "cuda" without an index becomes the GPU of the local rank.
    """
    if "TORCHELASTIC_RUN_ID" not in os.environ:
        yield str(device)
        return
    thread_count = max(1, get_thread_count() // int(os.environ["LOCAL_WORLD_SIZE"]))
    numba.set_num_threads(thread_count)
    torch.set_num_threads(thread_count)
    if device.type == "cuda":
        device = torch.device("cuda", int(os.environ["LOCAL_RANK"]) if device.index is None else device.index)
        torch.cuda.set_device(device)
    dist.init_process_group("cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo")
    try:
        yield str(device)
    finally:
        dist.destroy_process_group()


def get_world_size() -> int:
    return dist.get_world_size() if dist.is_initialized() else 1


def get_rank() -> int:
    return 0 if get_world_size() == 1 else dist.get_rank()


def is_main_process() -> bool:
    """Only the main process prints and writes."""
    return get_rank() == 0


def get_shard_range(item_count: int) -> range:
    """Return the item indices of this rank. Rank 0 has an item even if there are fewer items than ranks."""
    rank = get_rank()
    world_size = get_world_size()
    return range(-(-item_count * rank // world_size), -(-item_count * (rank + 1) // world_size))


def all_gather_objects(local_value: Value) -> list[Value]:
    """Return the value of every rank, in rank order."""
    values: list[Any] = [local_value] * get_world_size()
    if get_world_size() > 1:
        dist.all_gather_object(values, local_value)
    return values


def all_reduce_sum(local_tensor: Tensor) -> Tensor:
    """Return the differentiable sum over all ranks."""
    total: Tensor = local_tensor if get_world_size() == 1 else _AllReduceSum.apply(local_tensor)
    return total


def all_reduce_gradients(network: nn.Module) -> None:
    if get_world_size() == 1:
        return
    gradients = [parameter.grad for parameter in network.parameters() if parameter.grad is not None]
    totals = all_reduce_sum(torch.cat([gradient.flatten() for gradient in gradients]))
    sizes = [gradient.numel() for gradient in gradients]
    for gradient, total in zip(gradients, totals.split_with_sizes(sizes), strict=True):
        gradient.copy_(total.view_as(gradient))


class _AllReduceSum(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, local_tensor: Tensor) -> Tensor:
        total = local_tensor.clone(memory_format=torch.contiguous_format)
        dist.all_reduce(total)
        return total

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        return all_reduce_sum(gradient)
