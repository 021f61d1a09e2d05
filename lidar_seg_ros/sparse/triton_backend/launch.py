"""Launch helpers for all Triton kernels.

Arrays are allocated for the maximum row count, their capacity. The actual count is a device tensor that each kernel
loads, so the host never waits for it and one CUDA graph fits every scan. Loops over such a count are `while` loops:
under numpy 2.4, the interpreter of Triton 3.6 does not accept it in `range`.
"""

from collections.abc import Callable
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

# Capacities are multiples of this. Triton compiles another variant for a size that is not a multiple of 16.
BLOCK_SIZE = 256
_BLOCK_SIZE = tl.constexpr(BLOCK_SIZE)


def jit_kernel(function: Callable[..., Any]) -> Any:
    return triton.jit(function)


def launch_kernel(kernel: Any, grid: tuple[int, ...], first_argument: Tensor, *arguments: Any, **options: Any) -> None:
    """Launch `kernel` on the device of its first argument."""
    with torch.cuda.device_of(first_argument):  # type: ignore[no-untyped-call]
        kernel[grid](first_argument, *arguments, **options)


def launch_elementwise(kernel: Any, capacity: int, *arguments: Any) -> None:
    """Launch a kernel that takes its row indices from `get_block_offsets`."""
    launch_kernel(kernel, (capacity // BLOCK_SIZE,), *arguments)


def round_up_capacity(row_count: int) -> int:
    return -(-row_count // BLOCK_SIZE) * BLOCK_SIZE


@jit_kernel
def get_block_offsets() -> tl.tensor:
    return tl.program_id(0) * _BLOCK_SIZE + tl.arange(0, _BLOCK_SIZE)
