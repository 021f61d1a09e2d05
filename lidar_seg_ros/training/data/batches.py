"""Voxelized training batches, indexed by training step."""

from functools import cache
from typing import NamedTuple

import numpy as np
import torch.utils.data
from numpy.random import Generator

from lidar_seg_ros.common import distributed
from lidar_seg_ros.common.arrays import FloatArray, IntArray
from lidar_seg_ros.common.errors import InputError
from lidar_seg_ros.datasets import Dataset
from lidar_seg_ros.model.class_set import ClassSet
from lidar_seg_ros.preprocessing.features import compute_raw_features, compute_shape_features
from lidar_seg_ros.sparse.voxels import Voxels, collate_keys
from lidar_seg_ros.training.data import field_effects, transforms
from lidar_seg_ros.training.data.scene import Scene
from lidar_seg_ros.training.data.scene_sampler import SceneSampler
from lidar_seg_ros.training.data.simulation import sample_simulated_scene
from lidar_seg_ros.training.data.targets import TargetMapping
from lidar_seg_ros.training.recipe import Recipe

_MAX_MIXED_SCENE_COUNT = 3  # other scenes of the same step from which a scene receives instances
_SCENE_STREAM, _AUGMENTATION_STREAM, _SOURCE_STREAM = 1, 2, 3  # seed components of independent random streams


class TeacherBatch(NamedTuple):
    """The scenes of a batch of V voxels, as T voxels of the teacher's size."""

    keys: IntArray  # (T,) voxel keys
    features: FloatArray  # (T, in_channels) float32
    rows: IntArray  # (V,) int64 indices into `keys`: the teacher voxel of the point that labels each student voxel


class Batch(NamedTuple):
    keys: IntArray  # (V,) voxel keys
    features: FloatArray  # (V, in_channels) float32
    targets: IntArray  # (V,) rows of `TargetMapping.allowed`, or IGNORED_TARGET
    teacher: TeacherBatch | None = None


def voxelize_scene(scene: Scene, voxel_size: float) -> tuple[Voxels, FloatArray]:
    """Return the voxels and their features: raw features if `scene` has intensity, otherwise shape features."""
    if scene.intensity is None:
        return compute_shape_features(scene.points, voxel_size)
    return compute_raw_features(scene.points, scene.intensity, voxel_size)


class BatchDataset(torch.utils.data.Dataset[Batch]):
    """A picklable map-style data set whose item `step` is this rank's shard of that step's batch.

    A scan depends only on the recipe, the step and its index in the batch, so resuming, the world size and the worker
    count do not change the data. Steps beyond `len(self)` are valid too, and give batches that training never uses.

    Args:
        teacher_voxel_size: in meters; if given, each batch has a `teacher`.

    Raises:
        InputError: `recipe.scans_per_step` is less than the world size.
    """

    def __init__(
        self, datasets: list[Dataset], recipe: Recipe, class_set: ClassSet, teacher_voxel_size: float | None = None
    ) -> None:
        world_size = distributed.get_world_size()
        if recipe.scans_per_step < world_size:
            raise InputError(
                f"scans_per_step is {recipe.scans_per_step}: too few for {world_size} processes, "
                f"expected at least {world_size}"
            )
        self.targets = TargetMapping(class_set)
        self._samplers: list[SceneSampler] = []
        for index, dataset in enumerate(datasets):
            # A recipe weights a data set by repeating it. The repeats use one sampler, and so one scan cache.
            first_index = [other.frames for other in datasets].index(dataset.frames)
            is_repeat = first_index < index
            self._samplers.append(
                self._samplers[first_index] if is_repeat else SceneSampler(dataset, recipe, class_set)
            )
        self._recipe = recipe
        self._teacher_voxel_size = teacher_voxel_size
        # DataLoader workers are not members of the process group, so they cannot query the rank.
        self._scan_indices = distributed.get_shard_range(recipe.scans_per_step)

    def __len__(self) -> int:
        return self._recipe.steps

    def __getitem__(self, step: int) -> Batch:
        recipe = self._recipe
        batch_size = recipe.scans_per_step

        def create_rng(*stream: int) -> Generator:
            return np.random.default_rng([recipe.seed, step, *stream])

        # Several sectors give a more diverse batch than one full scan, and cover narrow fields of view.
        half_width_deg = int(create_rng().integers(40, 91)) if recipe.sectors else 180

        @cache
        def sample_source(index: int) -> str:
            source_rng = create_rng(_SOURCE_STREAM, index)
            if source_rng.random() >= recipe.simulated:
                return "data set"
            return "room" if source_rng.random() < recipe.indoor else "town"

        @cache
        def get_scene(index: int) -> Scene:
            scene_rng = create_rng(_SCENE_STREAM, index)
            if (source := sample_source(index)) != "data set":
                return sample_simulated_scene(half_width_deg, scene_rng, source == "room")
            sampler = self._samplers[(step * batch_size + index) % len(self._samplers)]
            return sampler.sample_scene(half_width_deg, scene_rng)

        scans = []
        for index in self._scan_indices:
            scene = get_scene(index)
            rng = create_rng(_AUGMENTATION_STREAM, index)
            if sample_source(index) != "room":
                offsets = range(1, min(batch_size, _MAX_MIXED_SCENE_COUNT + 1))
                other_indices = [(index - offset) % batch_size for offset in offsets]
                other_indices = [other for other in other_indices if sample_source(other) != "room"]
                if other_indices and rng.random() < recipe.slice_swap:
                    scene = transforms.swap_sector(scene, get_scene(other_indices[0]), half_width_deg, rng)
                if recipe.instance_mixing:
                    other_scenes = list(map(get_scene, other_indices))
                    scene = transforms.mix_instances(
                        scene, other_scenes, recipe.people_mixing, recipe.furniture_mixing, rng
                    )
                if recipe.precipitation and rng.random() < recipe.precipitation:
                    scene = field_effects.add_precipitation(scene, rng)
            if recipe.distortions:
                scene = scene.replace_points(transforms.apply_random_distortion(scene, rng))
            if recipe.voxel_filter and rng.random() < recipe.voxel_filter:
                scene = field_effects.apply_voxel_filter(scene, rng)
            scans.append(self._build_sample(scene.replace_points(transforms.apply_random_pose(scene.points, rng)), rng))
        return _collate_samples(scans)

    def _build_sample(self, scene: Scene, rng: Generator) -> Batch:
        voxels, features = voxelize_scene(scene, self._recipe.voxel_size)
        # A voxel takes the class of its first or last point, so over many steps a mixed voxel gets each of its classes.
        direction = rng.choice([-1, 1])
        point_indices = np.empty(len(voxels.keys), np.int64)
        point_indices[voxels.point_to_voxel[::direction]] = np.arange(len(scene.points))[::direction]
        targets = self.targets.code_to_target.take(scene.global_class_ids.take(point_indices))
        if self._teacher_voxel_size is None:
            return Batch(voxels.keys, features, targets)
        teacher_voxels, teacher_features = voxelize_scene(scene, self._teacher_voxel_size)
        rows = teacher_voxels.point_to_voxel.take(point_indices).astype(np.int64)
        return Batch(voxels.keys, features, targets, TeacherBatch(teacher_voxels.keys, teacher_features, rows))


def _collate_samples(samples: list[Batch]) -> Batch:
    keys, features, targets, teachers = zip(*samples, strict=True)
    teacher = None
    if teachers[0] is not None:
        teacher_keys, teacher_features, rows = zip(*teachers, strict=True)
        row_offsets = np.cumsum([0, *map(len, teacher_keys[:-1])])
        teacher = TeacherBatch(
            collate_keys(list(teacher_keys)),
            np.concatenate(teacher_features),
            np.concatenate([scan_rows + offset for scan_rows, offset in zip(rows, row_offsets, strict=True)]),
        )
    return Batch(collate_keys(list(keys)), np.concatenate(features), np.concatenate(targets), teacher)
