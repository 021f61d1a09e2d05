"""A function of static shapes, captured as a CUDA graph, with pinned buffers for its inputs and outputs."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor


class CudaGraphRunner:
    """Runs `function(*inputs)`: as a CUDA graph in `memory_pool`, or kernel by kernel if that is None.

    `function` returns the outputs to download, and one output that stays on the device.
    """

    def __init__(
        self, function: Callable[..., tuple[Sequence[Tensor], Tensor]], inputs: Sequence[Tensor], memory_pool: Any
    ) -> None:
        self._function = function
        self._inputs = inputs
        self._host_inputs = [_allocate_host_buffer(tensor) for tensor in inputs]
        self._host_outputs: list[Tensor] = []
        self._graph = None
        if memory_pool is not None:
            function(*inputs)  # no kernel may be compiled or loaded during the capture
            self._graph = torch.cuda.CUDAGraph()
            with (
                torch.cuda.device_of(inputs[0]),  # type: ignore[no-untyped-call]
                torch.cuda.graph(self._graph, memory_pool, torch.cuda.Stream(), capture_error_mode="thread_local"),  # type: ignore[no-untyped-call]
            ):
                self._outputs, self._device_output = function(*inputs)

    def run(self, arrays: Sequence[NDArray[Any]], row_count: int) -> tuple[list[NDArray[Any]], Tensor]:
        """Upload `arrays` to the first rows of the inputs.

        Returns copies of at most `row_count` rows of each download, and the device output, until the next run.
        """
        with torch.cuda.device_of(self._inputs[0]):  # type: ignore[no-untyped-call]
            for array, host_input, device_input in zip(arrays, self._host_inputs, self._inputs, strict=True):
                host_input.numpy()[: len(array)] = array
                device_input[: len(array)].copy_(host_input[: len(array)], non_blocking=True)
            if self._graph is None:
                self._outputs, self._device_output = self._function(*self._inputs)
            else:
                self._graph.replay()
            self._host_outputs = self._host_outputs or [_allocate_host_buffer(tensor) for tensor in self._outputs]
            for host_output, output in zip(self._host_outputs, self._outputs, strict=True):
                # The last copy blocks, which also completes the earlier ones on the stream.
                host_output[:row_count].copy_(output[:row_count], non_blocking=output is not self._outputs[-1])
        return [host_output.numpy()[:row_count].copy() for host_output in self._host_outputs], self._device_output


def _allocate_host_buffer(tensor: Tensor) -> Tensor:
    return torch.empty(tensor.shape, dtype=tensor.dtype, pin_memory=tensor.is_cuda)
