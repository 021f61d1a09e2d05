"""Support for `os.fork`, and so for `multiprocessing` pools, after the kernels have run.

A forked child inherits GNU OpenMP's record of a thread pool, but not the threads. A parallel region with several
threads then waits forever, while one with a single thread does not use the pool.
"""

import ctypes
import os
from functools import cache
from importlib import import_module

import numba
import torch


@cache
def register_fork_handler() -> None:
    """Make the kernels single-threaded in every child that this process forks from now on."""
    os.register_at_fork(after_in_child=_use_single_thread)


def _use_single_thread() -> None:
    torch.set_num_threads(1)
    try:
        threading_layer = numba.threading_layer()
    except ValueError:  # Numba has not started its threads, so the child starts its own
        return
    numba.set_num_threads(1)
    if threading_layer == "omp":
        # Numba terminates any child of the process that called launch_threads. A repeated call only updates that pid.
        omppool = import_module("numba.np.ufunc.omppool")
        ctypes.CFUNCTYPE(None, ctypes.c_int)(omppool.launch_threads)(1)
