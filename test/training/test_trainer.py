import numpy as np
import pytest
import torch
from helpers import TINY_RECIPE, get_valid_returns, simulate_scan, write_recipe

from lidar_seg_ros.preprocessing.features import compute_shape_features
from lidar_seg_ros.sparse.factory import create_backend
from lidar_seg_ros.sparse.numba_backend.backend import NumbaBackend
from lidar_seg_ros.training.data.batches import Batch
from lidar_seg_ros.training.loss import SegmentationLoss
from lidar_seg_ros.training.optimizer import Muon
from lidar_seg_ros.training.recipe import load_recipe
from lidar_seg_ros.training.trainer import Trainer


def create_trainer(tmp_path, backend):
    one_stage = {key: value[:1] for key, value in TINY_RECIPE.items() if isinstance(value, list)}
    recipe = load_recipe(write_recipe(tmp_path / "recipe.yaml", "cross-sensor", **one_stage))
    return Trainer(recipe, recipe.build_model_config(), backend)


def backpropagate(trainer, loss_scale=None):
    """Return the flat, unscaled gradient for a fixed batch."""
    if loss_scale:
        trainer.optimizer.load_state(trainer.optimizer.get_state() | {"loss_scale": torch.tensor(loss_scale)})
    voxels, features = compute_shape_features(get_valid_returns(simulate_scan("VLP-16", 4))[0], 0.5)
    loss_function = SegmentationLoss(np.eye(19, dtype=bool), np.ones(19, int), 0, 1, trainer.backend.device)
    trainer.backpropagate(Batch(voxels.keys, features, np.arange(len(features)) % 3), loss_function)
    gradient = torch.cat([parameter.grad.flatten().cpu() for parameter in trainer.network.parameters()])
    return gradient / trainer.optimizer.scaler.get_scale()


def test_float16_gradients_match_float32(tmp_path):
    pytest.importorskip("triton")
    expected = backpropagate(create_trainer(tmp_path, NumbaBackend(exact=True)))
    actual = backpropagate(create_trainer(tmp_path, create_backend("triton")), 2.0**10)
    assert (actual - expected).norm() < 0.05 * expected.norm()


def test_float16_overflow_halves_loss_scale(tmp_path):
    pytest.importorskip("triton")
    trainer = create_trainer(tmp_path, create_backend("triton"))
    initial_weight = trainer.network.stem[0].weight.detach().clone()
    assert not backpropagate(trainer, 2.0**30).isfinite().all()
    trainer.optimizer.step(0.01)
    assert trainer.optimizer.scaler.get_scale() == 2.0**29
    assert all(parameter.isfinite().all() for parameter in trainer.network.parameters())
    torch.testing.assert_close(trainer.network.stem[0].weight, initial_weight, rtol=1e-3, atol=0)


def test_muon_update_has_equal_singular_values():
    torch.manual_seed(0)
    weight = torch.zeros(27, 8, 16)
    weight.grad = torch.randn(27, 8, 16) * torch.logspace(0, -1.5, 16)
    optimizer = Muon([weight], weight_decay=0)
    optimizer.state[weight]["exp_avg"] = torch.zeros_like(weight)
    optimizer.param_groups[0]["lr"] = 1
    optimizer.step()
    singular_values = torch.linalg.svdvals(weight.flatten(0, 1)) / (0.2 * (27 * 8) ** 0.5)
    assert 0.6 < singular_values.min() < singular_values.max() < 1.25
