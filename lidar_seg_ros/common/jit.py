"""Numba decorators with the project's options, and building blocks for parallel loops."""

import ctypes
import logging
import math
import os
import platform
import stat
import tempfile
from collections.abc import Callable
from functools import cache, partial, wraps
from pathlib import Path
from types import FunctionType
from typing import Any, TypeVar, cast

import numba
import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.codegen import get_host_cpu_features
from numba.core.registry import cpu_target
from numba.extending import intrinsic

logger = logging.getLogger(__name__)

Function = TypeVar("Function", bound=Callable[..., Any])
Array = TypeVar("Array", bound=np.ndarray[Any, Any])
_JIT_OPTIONS: dict[str, Any] = {"nogil": True, "error_model": "numpy", "no_cfunc_wrapper": True}
_MIN_CHUNK_SIZE = 8192  # fewer values are copied sooner than another thread starts
_AT_HWCAP = 16
_HWCAP_ASIMDDP = 1 << 20
_I64 = ir.IntType(64)
_TASK_TYPE = ir.FunctionType(ir.VoidType(), [_I64, _I64])  # (task index, address of the arguments)

# LLVM's host detection omits Arm's dot product. Numba reads this setting when the first function is decorated.
if (
    (platform.system(), platform.machine()) == ("Linux", "aarch64")
    and numba.config.CPU_FEATURES is None
    and ctypes.CDLL(None).getauxval(_AT_HWCAP) & _HWCAP_ASIMDDP
):
    numba.config.CPU_FEATURES = f"{get_host_cpu_features()},+dotprod".lstrip(",")


def jit_serial(function: Function) -> Function:
    """Compile `function` as a single-threaded kernel."""
    return _compile_cached(function)


def jit_inline(function: Function) -> Function:
    """Inline `function` into the kernels that call it, which saves compiling it separately."""
    return _compile_cached(function, inline="always")


def jit_tasks(function: Function) -> Function:
    """Compile `function(task, *arguments)`. The result takes a task count for `task`, and runs the tasks in parallel.

    Numba optimizes the body of a `prange` loop five times and a task twice, so a task compiles much faster.
    A task counts no references, so it cannot allocate arrays, and its helpers must be `jit_inline`.
    """
    task = numba.njit(no_cpython_wrapper=True, _nrt=False, **_JIT_OPTIONS)(function)
    # Numba caches a function under its name and source file, and never one whose closure holds a kernel.
    source = function.__code__
    code = _launch.__code__.replace(co_filename=source.co_filename, co_firstlineno=source.co_firstlineno)
    launch = FunctionType(code, {"__name__": function.__module__, "_task": task, "_run_tasks": _run_tasks})
    launch.__name__ = launch.__qualname__ = function.__name__
    kernel = _compile_cached(launch)

    @wraps(function)
    def run_tasks(*arguments: Any) -> None:
        _load_threading_layer()
        kernel(*arguments)

    return cast("Function", run_tasks)


@cache
def _load_threading_layer() -> None:
    """A kernel from the cache links to the threading layer, which Numba loads only for a kernel's own `prange`."""
    get_thread_count()


def _launch(task_count: int, *arguments: Any) -> None:
    _run_tasks(_task, task_count, arguments)  # type: ignore[name-defined]  # noqa: F821


def _compile_cached(function: Function, **options: Any) -> Function:
    dispatcher = numba.njit(**_JIT_OPTIONS, **options)(function)
    try:
        dispatcher.enable_caching()
    except RuntimeError:  # none of Numba's cache directories is writable
        if directory := _find_temporary_cache_directory():
            numba.config.CACHE_DIR = str(directory)
            dispatcher.enable_caching()
    return cast("Function", dispatcher)


@cache
def _find_temporary_cache_directory() -> Path | None:
    """Return a directory that only this user can write to, because Numba unpickles its cache files."""
    try:
        directory = Path(tempfile.gettempdir(), f"lidar_seg_ros-kernels-{os.getuid()}")
        directory.mkdir(mode=0o700, exist_ok=True)
        status = directory.lstat()
        is_private = stat.S_ISDIR(status.st_mode) and status.st_uid == os.getuid() and not status.st_mode & 0o077
        if is_private and os.access(directory, os.W_OK):
            return directory
    except OSError:
        pass
    logger.warning("every start compiles the kernels again: set NUMBA_CACHE_DIR to a writable directory")
    return None


def _define_call_task(_: Any, task_address: Any, task: Any, arguments_address: Any) -> Any:
    def generate_code(context: Any, builder: Any, _: Any, values: Any) -> Any:
        builder.call(builder.inttoptr(values[0], _TASK_TYPE.as_pointer()), values[1:])
        return context.get_dummy_value()

    return types.void(types.int64, types.int64, types.int64), generate_code


def _define_run_tasks(typing_context: Any, function: Any, task_count: Any, arguments: Any) -> Any:
    """Run `function` through its address, so that one compiled `prange` loop serves every task."""
    task_signature = function.get_call_type(typing_context, (types.int64, *arguments), {})
    loop_type = numba.typeof(_call_tasks)
    loop_signature = loop_type.get_call_type(typing_context, (types.int64,) * 3, {})

    def generate_code(context: Any, builder: Any, _: Any, values: Any) -> Any:
        compiled = function.dispatcher.overloads[task_signature.args]
        context.add_linking_libs([compiled.library])
        # The arguments, and a flag that a failed task sets.
        frame = cgutils.alloca_once_value(builder, cgutils.make_anonymous_struct(builder, [values[2], _I64(0)]))
        entry = ir.Function(builder.module, _TASK_TYPE, builder.module.get_unique_name("run_task"))
        entry.linkage = "internal"
        task_builder = ir.IRBuilder(entry.append_basic_block())
        task_frame = task_builder.inttoptr(entry.args[1], frame.type)
        task_arguments = task_builder.load(cgutils.gep_inbounds(task_builder, task_frame, 0, 0))
        operands = [entry.args[0], *cgutils.unpack_tuple(task_builder, task_arguments, len(arguments))]
        status, _ = context.call_internal_no_propagate(task_builder, compiled.fndesc, task_signature, operands)
        with task_builder.if_then(status.is_error):
            task_builder.store(_I64(1), cgutils.gep_inbounds(task_builder, task_frame, 0, 1))
        task_builder.ret_void()

        loop_operands = [builder.ptrtoint(entry, _I64), values[1], builder.ptrtoint(frame, _I64)]
        context.get_function(loop_type, loop_signature)(builder, loop_operands)
        with builder.if_then(cgutils.is_not_null(builder, builder.load(cgutils.gep_inbounds(builder, frame, 0, 1)))):
            context.call_conv.return_user_exc(builder, RuntimeError, (f"{compiled.fndesc.qualname}: a task failed",))
        return context.get_dummy_value()

    return types.void(function, types.int64, arguments), generate_code


def _define_fetch_and_increment(_: Any, counters: Any, index: Any) -> Any:
    """Atomically increment element `index` of the int64 array `counters`, and return its previous value."""

    def generate_code(context: Any, builder: Any, _: Any, values: Any) -> Any:
        pointer = builder.gep(context.make_array(counters)(context, builder, values[0]).data, [values[1]])
        return builder.atomic_rmw("add", pointer, _I64(1), "monotonic")

    return types.int64(counters, types.int64), generate_code


fetch_and_increment: Any = intrinsic(_define_fetch_and_increment)
_call_task: Any = intrinsic(_define_call_task)
_run_tasks: Any = intrinsic(_define_run_tasks)


@partial(_compile_cached, parallel=True)
def _call_tasks(task_address: int, task_count: int, arguments_address: int) -> None:
    if task_count == 1:
        _call_task(task_address, 0, arguments_address)
    else:
        for task in numba.prange(task_count):
            _call_task(task_address, task, arguments_address)


def get_target_features() -> list[str]:
    """Return the LLVM features of the CPU that Numba compiles for, such as "+avx2"."""
    return str(cpu_target.target_context.codegen().magic_tuple()[2]).split(",")


def is_cache_cold() -> bool:
    """Return whether this process had to compile, and could cache, the kernel that every task needs."""
    get_thread_count()
    _call_tasks(0, 0, 0)
    statistics = cast("Any", _call_tasks).stats
    return bool(statistics.cache_misses and statistics.cache_path)


def get_thread_count() -> int:
    """Return the number of threads that a parallel kernel uses when the calling thread launches it."""
    return int(numba.get_num_threads())


def get_chunk_count(value_count: int) -> int:
    """Return the number of tasks for a loop that does little work for each of `value_count` values."""
    return min(get_thread_count(), 1 + value_count // _MIN_CHUNK_SIZE)


@jit_inline
def get_chunk_bounds(item_count: int, chunk: int, chunk_count: int) -> tuple[int, int]:
    """Return (start, stop) of chunk number `chunk` when `item_count` items are split evenly into `chunk_count`."""
    start = item_count * np.int64(chunk) // chunk_count
    stop = item_count * (np.int64(chunk) + 1) // chunk_count
    return start, stop  # type: ignore[return-value]


def compact_chunks(rows: Any, row_counts: Any) -> int:
    """Concatenate the first `row_counts[c]` rows of each chunk c in place, and return the total row count.

    `rows` is split as by `get_chunk_bounds`.
    """
    values = memoryview(rows.reshape(-1))  # unlike NumPy, it moves overlapping values without a temporary copy
    width = math.prod(rows.shape[1:])
    total_count = 0
    for chunk, row_count in enumerate(row_counts.tolist()):
        if (start := len(rows) * chunk // len(row_counts)) > total_count:
            values[total_count * width : (total_count + row_count) * width] = values[
                start * width : (start + row_count) * width
            ]
        total_count += row_count
    return total_count


def take_rows(values: Array, indices: Any) -> Array:
    """Return `values[indices]` for 1-D or 2-D `values`, several times faster than NumPy.

    `indices` are non-negative integers. No bounds are checked.
    """
    rows = np.empty((len(indices), *values.shape[1:]), values.dtype)
    chunk_count = get_chunk_count(rows.size)
    indices = np.ascontiguousarray(indices)
    # Dtypes of one size share a compiled kernel.
    _copy_rows(chunk_count, chunk_count, *(array.view(f"u{array.itemsize}") for array in (values, indices, rows)))
    return rows  # type: ignore[return-value]


@jit_tasks
def _copy_rows(chunk: int, chunk_count: int, values: Any, indices: Any, rows: Any) -> None:
    start, stop = get_chunk_bounds(len(indices), chunk, chunk_count)
    for i in range(np.uint64(start), np.uint64(stop)):
        if values.ndim == 1:
            rows[i] = values[indices[i]]
        else:
            for column in range(values.shape[1]):
                rows[i, column] = values[indices[i], column]
