"""Batch preparation in worker processes."""

import multiprocessing
import os
import threading
from collections.abc import Iterator
from typing import Any

import numba
import torch
from torch.utils.data import DataLoader, Dataset

from lidar_seg_ros.common.errors import InputError
from lidar_seg_ros.common.jit import get_thread_count
from lidar_seg_ros.training.data.batches import Batch, BatchDataset

_MIN_STEPS_FOR_WORKERS = 100  # a shorter run ends before the workers have repaid their start
_MAX_WORKERS = 32


def iter_batches(batches: BatchDataset, steps: range, device: torch.device) -> Iterator[Batch]:
    """Yield the batch of each step, in order, with tensors in place of its arrays."""
    worker_count = get_worker_count(device, len(steps))
    context = None
    if worker_count:
        context = multiprocessing.get_context("forkserver")  # OpenMP and CUDA do not survive a fork
        context.set_forkserver_preload([__name__])
    loader = DataLoader(
        _ErrorForwardingDataset(batches),
        batch_size=None,
        sampler=steps,
        num_workers=worker_count,
        pin_memory=device.type == "cuda",
        worker_init_fn=_initialize_worker,
        multiprocessing_context=context,
    )
    for item in loader:
        if isinstance(item, Exception):
            raise item
        yield item


def get_worker_count(device: torch.device, step_count: int) -> int:
    if step_count < _MIN_STEPS_FOR_WORKERS:
        return 0
    # A GPU needs one core to launch kernels. On the CPU, the network needs most of the cores.
    return min(get_thread_count() - 1 if device.type == "cuda" else get_thread_count() // 4, _MAX_WORKERS)


class _ErrorForwardingDataset(Dataset[Any]):
    """Returns input errors as items, because DataLoader would append a traceback to their message."""

    def __init__(self, batches: BatchDataset) -> None:
        self._batches = batches

    def __getitem__(self, step: int) -> Batch | Exception:
        try:
            return self._batches[step]
        except (InputError, OSError) as error:
            return error


def _initialize_worker(_: int) -> None:
    numba.set_num_threads(1)
    # DataLoader watches only the direct parent, which is the fork server, and that outlives a killed trainer.
    threading.Thread(target=_exit_with_parent, daemon=True).start()


def _exit_with_parent() -> None:
    parent = multiprocessing.parent_process()
    assert parent is not None
    parent.join()
    os._exit(1)
