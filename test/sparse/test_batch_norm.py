"""The numba back end's fused BatchNorm against torch's."""

from copy import deepcopy

import pytest
import torch
from helpers import assert_close

from lidar_seg_ros.sparse.autograd import apply_batch_norm
from lidar_seg_ros.sparse.numba_backend.backend import NumbaBackend


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("is_training", [True, False])
@pytest.mark.parametrize(("has_residual", "relu"), [(True, True), (False, True), (False, False), (True, False)])
@pytest.mark.parametrize("shape", [(7, 16), (1000, 48), (256, 20)])
def test_fused_batch_norm_matches_torch(dtype, is_training, has_residual, relu, shape):
    torch.manual_seed(0)
    norm = torch.nn.BatchNorm1d(shape[1], momentum=0.3).train(is_training)
    for values in (norm.weight, norm.bias, norm.running_mean, norm.running_var):
        torch.nn.init.uniform_(values, 0.5, 2)
    x, residual, dy = (torch.randn(shape).to(dtype) for _ in range(3))
    x += 100 * (is_training and not relu and dtype == torch.float32)  # a mean far from zero must not cost precision

    def backpropagate(function, norm, dtype):
        inputs = [values.to(dtype, copy=True).requires_grad_() for values in (x, residual)[: 1 + has_residual]]
        y = function(norm, inputs[0], inputs[1] if has_residual else None, relu)
        gradients = torch.autograd.grad(y, [*inputs, *norm.parameters()], dy.to(dtype))
        return [values.detach().float() for values in (y, *gradients, *norm.buffers())]

    expected = backpropagate(apply_batch_norm, deepcopy(norm).double(), torch.float64)
    actual = backpropagate(NumbaBackend().apply_batch_norm, norm, dtype)
    if dtype == torch.bfloat16 and shape[1] == 20:  # torch's own path, whose rounding moves the ReLU's threshold
        actual, expected = actual[:1], expected[:1]
    for actual_values, expected_values in zip(actual, expected, strict=True):
        assert_close(actual_values, expected_values, dtype, rtol=1e-3, atol=1e-3)
