import pickle

import numpy as np
import pytest
from helpers import TINY_RECIPE, write_recipe, write_semantickitti
from torch.utils.data import DataLoader

from lidar_seg_ros import InputError
from lidar_seg_ros.common import distributed
from lidar_seg_ros.datasets import open_dataset
from lidar_seg_ros.model.class_set import ClassSet
from lidar_seg_ros.model.serialization import SHIPPED_MODEL
from lidar_seg_ros.training.data.batches import BatchDataset
from lidar_seg_ros.training.recipe import load_recipe


@pytest.fixture
def create_batches(tmp_path):
    dataset = open_dataset(write_semantickitti(tmp_path, 3), "train")
    recipe = load_recipe(write_recipe(tmp_path / "recipe.yaml", "cross-sensor", steps=6, **TINY_RECIPE))

    def create_for_rank(rank=0, world_size=1):
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(distributed, "get_rank", lambda: rank)
            patch.setattr(distributed, "get_world_size", lambda: world_size)
            return BatchDataset([dataset], recipe, ClassSet("semantickitti19"))

    return create_for_rank


def test_batch_dataset_gives_identical_batches_in_worker_process(create_batches):
    batches = create_batches()
    loader = DataLoader(batches, batch_size=None, collate_fn=tuple, num_workers=1, multiprocessing_context="spawn")
    np.testing.assert_equal(list(loader), [batches[step] for step in range(6)])


def test_batch_dataset_keeps_shard_outside_process_group(create_batches):
    expected = create_batches()[0]
    shards = [pickle.loads(pickle.dumps(create_batches(rank, world_size=2)))[0] for rank in range(2)]
    np.testing.assert_array_equal(np.concatenate([shard.features for shard in shards]), expected.features)
    np.testing.assert_array_equal(np.concatenate([shard.targets for shard in shards]), expected.targets)


def test_batch_dataset_rejects_world_size_above_batch_size(create_batches):
    with pytest.raises(InputError, match="scans_per_step is 2: too few for 3 processes"):
        create_batches(world_size=3)


def test_teacher_rows_address_same_points_as_student_voxels(tmp_path):
    recipe = load_recipe(write_recipe(tmp_path / "recipe.yaml", "simulated", voxel_size=0.2, **TINY_RECIPE))
    expected = BatchDataset([], recipe, ClassSet("street21"))[0]
    batch = BatchDataset([], recipe, ClassSet("street21"), teacher_voxel_size=0.1)[0]
    assert expected.teacher is None
    np.testing.assert_equal(batch[:3], expected[:3])
    assert len(batch.teacher.keys) > len(batch.keys)
    assert (np.diff(batch.teacher.keys) > 0).all()
    height_feature_errors = batch.teacher.features[batch.teacher.rows, 4] - batch.features[:, 4]
    assert abs(height_feature_errors).max() < 1.5 * 0.25  # its slope is at most 1.5 per meter


@pytest.mark.parametrize("name", ["shipped", "default"])
def test_recipe_resolves_shipped_model_names(tmp_path, name):
    recipe = load_recipe(write_recipe(tmp_path / "recipe.yaml", "finetune", start_from=name, teacher=name))
    assert recipe.start_from == recipe.teacher == SHIPPED_MODEL
