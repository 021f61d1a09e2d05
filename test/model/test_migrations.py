"""The fixtures were written by the releases that introduced their format versions."""

import json
from pathlib import Path

import pytest
import safetensors.torch
import torch

from lidar_seg_ros.model.migrations import FORMAT_VERSION
from lidar_seg_ros.model.serialization import load_model
from lidar_seg_ros.sparse.numba_backend.backend import NumbaBackend
from lidar_seg_ros.training.checkpoint import read_checkpoint, restore_checkpoint
from lidar_seg_ros.training.recipe import load_recipe
from lidar_seg_ros.training.trainer import Trainer

FIXTURE_DIRECTORY = Path(__file__).parents[1] / "training"


@pytest.mark.parametrize("version", range(1, FORMAT_VERSION))
def test_restored_trainer_holds_every_stored_tensor(version):
    path = FIXTURE_DIRECTORY / f"format{version}/model.checkpoint.safetensors"
    recipe = load_recipe(path.with_name("recipe.yaml"))
    trainer = Trainer(recipe, recipe.build_model_config(), NumbaBackend())
    restore_checkpoint(trainer, read_checkpoint(trainer, {}, path))
    optimizer_state = trainer.optimizer.get_state()
    actual = trainer.network.state_dict() | {f"training.{name}": tensor for name, tensor in optimizer_state.items()}
    for name, expected in safetensors.torch.load_file(path).items():
        if name not in ("training.recipe", "training.steps_done"):
            torch.testing.assert_close(actual[name], expected, rtol=0, atol=0)
    assert trainer.steps_done == optimizer_state["adam_steps"] == 3


def test_version_2_recipe_keys_are_renamed():
    checkpoint = load_model(FIXTURE_DIRECTORY / "format2/model.checkpoint.safetensors")
    recipe = json.loads(checkpoint.training_state["recipe"].numpy().tobytes())
    assert (recipe["instance_mixing"], recipe["initial_model_weight"]) == (False, 0.25)
    assert not {"visitors", "taken_back"} & recipe.keys()
