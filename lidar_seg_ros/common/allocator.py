"""Tuning of the C library's memory allocator, for processes that handle one scan after another."""

import ctypes

_M_TRIM_THRESHOLD = -1
_M_MMAP_THRESHOLD = -3
_MAX_RETAINED_SIZE = 128 << 20  # bytes
_MAX_HEAP_BLOCK_SIZE = 32 << 20  # bytes; glibc's upper limit


def retain_freed_memory() -> None:
    """Make glibc reuse a scan's freed buffers. By default it unmaps them, and each scan faults the pages in again."""
    if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):
        mallopt(_M_MMAP_THRESHOLD, _MAX_HEAP_BLOCK_SIZE)
        mallopt(_M_TRIM_THRESHOLD, _MAX_RETAINED_SIZE)
