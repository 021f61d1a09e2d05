"""Sample scenes from a data set, each with an emulated sensor drawn from the recipe's distribution."""

from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
from numpy.random import Generator

from lidar_seg_ros.common.arrays import IntArray
from lidar_seg_ros.common.errors import InputError, prefix_errors
from lidar_seg_ros.common.geometry import make_z_rotation, transform_points
from lidar_seg_ros.datasets import Dataset
from lidar_seg_ros.io.point_cloud import get_intensity, get_positions, get_rings
from lidar_seg_ros.model.class_set import ClassSet
from lidar_seg_ros.preprocessing.ground import GroundPlane
from lidar_seg_ros.preprocessing.preprocessor import Preprocessor
from lidar_seg_ros.sensor.beams import Beams, find_beams
from lidar_seg_ros.sensor.layouts import BeamLayout
from lidar_seg_ros.training.data import emulation, transforms
from lidar_seg_ros.training.data.instance_bank import InstanceBank
from lidar_seg_ros.training.data.object_insertion import insert_simulated_objects
from lidar_seg_ros.training.data.scene import (
    GLOBAL_CLASS_ID_COUNT,
    MIN_POINT_COUNT,
    Scene,
    Sector,
    concatenate_scenes,
    encode_class_ids,
)
from lidar_seg_ros.training.recipe import Recipe

_MAX_SWEEP_COUNT = 4  # neighboring scans aggregated with a scan
_MAX_SWEEP_FRAME_OFFSET = 9
_MAX_SWEEP_DISTANCE_M = 12.0
_MIN_SENSOR_HEIGHT_M = 0.3  # a lower origin indicates a vehicle frame
_ROOF_HEIGHT_M = 1.8  # the assumed sensor height in a vehicle frame
_MAX_SAMPLING_ATTEMPTS = 100
_MAX_INSTANCE_BANK_SCAN_COUNT = 400
# Per data set and process: a small data set is read once, and a large one takes about 1 GB with 64 beams.
_SCAN_CACHE_SIZE = 512


class _CachedScan(NamedTuple):
    """The V >= 1 valid returns of a scan, in the sensor's frame."""

    scene: Scene
    ground: GroundPlane
    beams: Beams | None  # with int16 `point_to_beam`, which saves memory
    instance_ids: IntArray | None  # (V,)


class SceneSampler:
    """Picklable: a copy starts with an empty scan cache.

    Raises:
        InputError: `class_set` has no training targets for the label space of `dataset`.
    """

    def __init__(self, dataset: Dataset, recipe: Recipe, class_set: ClassSet) -> None:
        if not class_set.get_training_targets(dataset.label_space):
            raise InputError(f"the class set {class_set.name} lists no ids of {dataset.label_space}")
        self._dataset = dataset
        self._recipe = recipe
        self._class_set = class_set
        self._preprocessor = Preprocessor(recipe)
        self._create_scan_cache()

        self._static_class_mask = np.ones(GLOBAL_CLASS_ID_COUNT, np.bool_)
        self._static_class_mask[encode_class_ids(np.array(dataset.moving_class_ids), dataset.label_space)] = False

        last_indices = {frame.sequence: index for index, frame in enumerate(dataset.frames)}
        self._layouts = emulation.assign_sequence_layouts(list(last_indices), recipe.sequence_layouts, recipe.seed)
        if any(
            getattr(recipe, mode) for mode in emulation.RESAMPLING_MODES
        ):  # validate the pose files before training starts
            for index in last_indices.values():
                dataset.get_pose(index)
        self._instance_bank = self._build_instance_bank() if recipe.pasted_objects else InstanceBank()

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_get_scan"}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._create_scan_cache()

    def sample_scene(self, half_width_deg: int, rng: Generator) -> Scene:
        """Return a random sector of a random scan, centered on +x, and leveled unless the features are raw."""
        recipe = self._recipe
        index, (full_scene, ground, beams, _) = self._sample_scan(rng)
        sector = Sector(int(rng.integers(360)), half_width_deg)

        sensor_mode = str(
            rng.choice(list(recipe.sensor_mode_probabilities), p=list(recipe.sensor_mode_probabilities.values()))
        )
        sensor_height_m = ground.height if ground.height > _MIN_SENSOR_HEIGHT_M else _ROOF_HEIGHT_M
        if sensor_mode in emulation.RESAMPLING_MODES:
            dense_scene = self._aggregate_sweeps(full_scene, index, sector, rng)
            dense_scene = transforms.extrude_structures(dense_scene, ground, rng)
            dense_scene = self._instance_bank.paste_instances(dense_scene, recipe.pasted_objects, rng)
            scene = emulation.resample_scene(dense_scene, sensor_mode, rng, sensor_height_m)
            if len(scene.points) < MIN_POINT_COUNT:
                scene = full_scene.select_points(sector.contains_points(full_scene.points))
        else:
            layout = self._layouts[self._dataset.frames[index].sequence]
            for candidate_sector in (sector, Sector(0, 180)):  # the whole scan replaces a sector that is too sparse
                indices = np.flatnonzero(candidate_sector.contains_points(full_scene.points))
                scene = _subsample_scene(full_scene, beams, indices, sensor_mode, layout, rng)
                if len(scene.points) >= MIN_POINT_COUNT:
                    break
        if len(scene.points) < MIN_POINT_COUNT:
            scene = full_scene

        points = transforms.add_range_noise(scene.points, rng) if recipe.distortions else scene.points
        points = ground.level_points(points) if recipe.features == "shape" else points
        scene = scene.replace_points(transform_points(points, make_z_rotation(-np.radians(sector.center_deg))))
        if recipe.simulated_objects or recipe.simulated_debris:
            scene = insert_simulated_objects(
                scene, sensor_height_m, recipe.simulated_objects, rng, recipe.simulated_debris
            )
        return scene

    def _create_scan_cache(self) -> None:
        self._get_scan = lru_cache(_SCAN_CACHE_SIZE)(self._load_scan)

    def _build_instance_bank(self) -> InstanceBank:
        instance_bank = InstanceBank()
        scan_count = len(self._dataset)
        for index in range(0, scan_count, -(-scan_count // _MAX_INSTANCE_BANK_SCAN_COUNT)):
            if (scan := self._get_scan(index)) is None:
                continue
            if scan.instance_ids is None:
                break
            # Without poses the scans are not a tracked sequence, so each one numbers its instances independently.
            id_scope = index + 1 if self._dataset.get_pose(index) is None else 0
            instance_bank.extract_instances(scan.scene, scan.instance_ids, id_scope)
        return instance_bank

    def _sample_scan(self, rng: Generator) -> tuple[int, _CachedScan]:
        """Return a random scan and its index. Recordings can contain empty scans, which are skipped."""
        for _ in range(_MAX_SAMPLING_ATTEMPTS):
            index = int(rng.integers(len(self._dataset)))
            if (scan := self._get_scan(index)) is not None:
                return index, scan
        raise InputError(
            f"{self._dataset.frames[index].scan} has no returns to train on: "
            f"all {_MAX_SAMPLING_ATTEMPTS} sampled scans were empty"
        )

    def _load_scan(self, index: int) -> _CachedScan | None:
        """Read and preprocess a scan. Return None if it has no valid returns."""
        cloud, raw_class_ids, instance_ids = self._dataset[index]
        paths = self._dataset.frames[index]
        self._class_set.check_class_ids(raw_class_ids, self._dataset.label_space, paths.labels)
        with prefix_errors(paths.scan):
            points = get_positions(cloud)
            if self._recipe.features == "raw":
                if (intensity := get_intensity(cloud)) is None:
                    raise InputError("features is 'raw', which requires an intensity field, but the scan has none")
                points = np.column_stack([points, intensity])
            scan = self._preprocessor.process_scan(points, get_rings(cloud))
        if scan is None:
            return None
        global_class_ids = encode_class_ids(raw_class_ids.take(scan.valid_indices), self._dataset.label_space)
        instance_ids = None if instance_ids is None else instance_ids.take(scan.valid_indices)
        beams = find_beams(scan.points, scan.ring)
        beams = beams and Beams(beams.elevations, beams.point_to_beam.astype(np.int16))
        return _CachedScan(Scene(scan.points, global_class_ids, scan.intensity), scan.ground, beams, instance_ids)

    def _aggregate_sweeps(self, scene: Scene, index: int, sector: Sector, rng: Generator) -> Scene:
        """Densify `sector` of `scene` (the scan at `index`) with the static points of pose-aligned nearby scans."""
        dataset = self._dataset
        pose = dataset.get_pose(index)
        parts = [scene.select_points(sector.contains_points(scene.points))]
        if pose is None:
            return parts[0]
        start = max(index - _MAX_SWEEP_FRAME_OFFSET, 0)
        stop = min(index + _MAX_SWEEP_FRAME_OFFSET + 1, len(dataset))
        sweep_count = 0
        for sweep_index in rng.permutation(range(start, stop)).tolist():
            if sweep_count == _MAX_SWEEP_COUNT:
                break
            if sweep_index == index or dataset.frames[sweep_index].sequence != dataset.frames[index].sequence:
                continue
            sweep_pose = dataset.get_pose(sweep_index)
            if sweep_pose is not None and np.linalg.norm(sweep_pose[:3, 3] - pose[:3, 3]) < _MAX_SWEEP_DISTANCE_M:
                sweep_count += 1
                if (sweep := self._get_scan(sweep_index)) is not None:
                    matrix = np.linalg.solve(pose, sweep_pose)[:3].astype(np.float32)
                    points = transform_points(sweep.scene.points, matrix)
                    part = sweep.scene.replace_points(points).select_points(sector.contains_points(points))
                    static_mask = self._static_class_mask.take(part.global_class_ids)
                    parts.append(part if static_mask.all() else part.select_points(static_mask))
        return concatenate_scenes(parts)


def _subsample_scene(
    scene: Scene, beams: Beams | None, indices: IntArray, sensor_mode: str, layout: BeamLayout | None, rng: Generator
) -> Scene:
    """Apply `emulation.subsample_points` to the points of `scene` at `indices`."""
    scene = scene.take_points(indices)
    beams = beams and Beams(beams.elevations, beams.point_to_beam.take(indices).astype(np.int32))
    kept_indices = emulation.subsample_points(scene.points, beams, sensor_mode, layout, rng) if len(indices) else None
    return scene if kept_indices is None else scene.take_points(kept_indices)
