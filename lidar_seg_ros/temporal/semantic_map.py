"""A voxel map of labeled scans, without the trails of moving objects."""

from collections import defaultdict, deque
from collections.abc import Sequence
from itertools import product
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from lidar_seg_ros.common.arrays import BoolArray, FloatArray, IntArray, PointCloud
from lidar_seg_ros.common.errors import InputError
from lidar_seg_ros.inference.class_roles import build_filter_mask
from lidar_seg_ros.inference.result import Segmentation
from lidar_seg_ros.io.point_cloud import append_labels
from lidar_seg_ros.model.classes import PointClass
from lidar_seg_ros.temporal.poses import apply_pose, compute_leveled_to_cloud, invert_pose, parse_pose
from lidar_seg_ros.temporal.roles import Role, build_role_table
from lidar_seg_ros.temporal.visibility import FREE, OCCUPIED, RangeImage
from lidar_seg_ros.temporal.voxel_store import VoxelStore

DEFAULT_VOXEL_SIZE_M = 0.2
MIN_VOXEL_SIZE_M = 0.01
MAX_VOXEL_SIZE_M = 10.0

_POSITION_DTYPE = np.dtype([(axis, "<f8") for axis in "xyz"])
_TILE_SIZE_M = 20.0
_TILE_OFFSETS = list(product(range(-3, 4), repeat=3))  # the tiles around the sensor, whose voxels a scan may carve
_MAX_RAY_GAP_M = {False: 0.5, True: 1.2}  # by whether the voxel is movable
_MAX_EVIDENCE = {False: 20, True: 3}
_MIN_EVIDENCE = -3
_SNAPSHOT_INTERVAL = 5  # scans
_SNAPSHOT_COUNT = 4
_COLUMN_SIZE_M = (0.6, 0.6, 8.0)  # the movable voxels of one column are kept or removed together
_MIN_STATIONARY_SCAN_COUNT = 8


class SemanticMap:
    """Fuses scans, in time order, into voxels of `voxel_size` meters. Memory grows with the mapped area only.

    A voxel is left out if rays of other scans pass through it as often as they end in it. A vehicle or person is
    also left out unless it was seen at rest.
    """

    def __init__(self, classes: Sequence[PointClass], voxel_size: float = DEFAULT_VOXEL_SIZE_M) -> None:
        if not MIN_VOXEL_SIZE_M <= voxel_size <= MAX_VOXEL_SIZE_M:
            raise InputError(f"voxel_size must be {MIN_VOXEL_SIZE_M:g} to {MAX_VOXEL_SIZE_M:g} m, got {voxel_size:g}")
        self.classes = classes
        self.voxel_size = voxel_size
        self.scan_count = 0
        self._role_table = build_role_table(classes)
        self._store = VoxelStore(voxel_size)
        # Ground is never carved, so only the other voxels are indexed. The key is (is_movable, x, y, z).
        self._tiles: defaultdict[tuple[int, ...], IntArray] = defaultdict(lambda: np.empty(0, np.int32))
        self._snapshots: deque[tuple[RangeImage, FloatArray]] = deque(maxlen=_SNAPSHOT_COUNT)

    def add_scan(self, points: FloatArray, result: Segmentation, pose: ArrayLike) -> None:
        """Add (N, 3) or (N, 4) `points` with their `result`. The (4, 4) `pose` transforms them to the map's frame."""
        if points.ndim != 2 or len(points) != len(result.labels) or points.shape[1] not in (3, 4):
            raise InputError(f"points must have shape ({len(result.labels)}, 3), as in result, got {points.shape}")
        roles = self._role_table.take(result.labels)
        indices = np.flatnonzero((result.labels > 0) & (roles != Role.NOISE.value))
        if result.ground is None or len(indices) == 0:
            return
        cloud_to_map = parse_pose(pose)
        points = points.take(indices, axis=0)[:, :3]
        roles = roles.take(indices)
        new_start = len(self._store.voxels)
        self._store.add_points(
            apply_pose(cloud_to_map, points),
            result.labels.take(indices),
            result.confidence.take(indices),
            roles >= Role.VEHICLE.value,
            self.scan_count,
        )
        self._index_new_voxels(new_start)
        image = RangeImage(result.ground.level_input_points(points), roles == Role.GROUND.value, result.ground.height)
        leveled_to_map = cloud_to_map @ compute_leveled_to_cloud(result.ground)
        for is_movable in (False, True):
            self._update_evidence(image, leveled_to_map, is_movable)
        if self.scan_count % _SNAPSHOT_INTERVAL == 0:
            self._snapshots.append((image, leveled_to_map))
        self.scan_count += 1

    def to_cloud(self, excluded_classes: Sequence[str] = ()) -> PointCloud:
        """Return a (1, V) cloud of the voxels' centroids: float64 x, y and z, `label`, `confidence` and `rgb`."""
        excluded_mask = build_filter_mask(excluded_classes, self.classes)
        voxels = self._store.voxels
        labels, confidence = self._store.compute_labels()
        is_kept = (voxels["evidence"] > 0) | (self._role_table.take(labels) == Role.GROUND.value)
        movable_indices = np.flatnonzero(voxels["is_movable"])
        is_kept[movable_indices] &= self._find_stationary(voxels[movable_indices])
        self._store.resolve_shared_cells(is_kept)
        is_kept &= ~excluded_mask.take(labels)
        cloud = voxels["position"][is_kept].view(_POSITION_DTYPE).reshape(1, -1)
        palette = np.array([point_class.colour for point_class in self.classes], np.uint8)
        return append_labels(cloud, labels[is_kept], confidence[is_kept], palette)

    def _index_new_voxels(self, start: int) -> None:
        voxels = self._store.voxels[start:]
        indices = np.flatnonzero(self._role_table.take(voxels["labels"][:, 0]) != Role.GROUND.value)
        tiles = np.floor(voxels["position"][indices] / _TILE_SIZE_M).astype(np.int64)
        keys = np.column_stack([voxels["is_movable"][indices], tiles])
        order = np.lexsort(keys.T)
        for group in np.split(order, np.flatnonzero(np.diff(keys[order], axis=0).any(axis=1)) + 1):
            if len(group):
                key = tuple(keys[group[0]].tolist())
                self._tiles[key] = np.concatenate([self._tiles[key], start + indices[group]], dtype=np.int32)

    def _update_evidence(self, image: RangeImage, leveled_to_map: FloatArray, is_movable: bool) -> None:
        """Count the scan for or against each nearby voxel. `VoxelStore` has already counted it for those it hit."""
        x, y, z = np.floor(leveled_to_map[:3, 3] / _TILE_SIZE_M).astype(np.int64).tolist()
        keys = ((int(is_movable), x + dx, y + dy, z + dz) for dx, dy, dz in _TILE_OFFSETS)
        if not (tiles := [self._tiles[key] for key in keys if key in self._tiles]):
            return
        indices = np.concatenate(tiles)
        voxels = self._store.voxels
        points = apply_pose(invert_pose(leveled_to_map), voxels["position"][indices]).astype(np.float32)
        states = image.classify_space(points, np.eye(4), _MAX_RAY_GAP_M[is_movable])
        is_hit = voxels["last_scan"][indices] == self.scan_count
        is_free = (states == FREE) & ~is_hit
        is_near_hit = (states == OCCUPIED) & ~is_hit
        if is_movable:
            # The beams of a sparse sensor seldom hit the same voxel twice.
            voxels["hit_count"][indices[is_near_hit]] += 1
            changes = -is_free.astype(np.int8)
            hit_points = points[is_hit]
            has_arrived = np.zeros(len(hit_points), np.bool_)
            for snapshot, snapshot_to_map in self._snapshots:
                pose = invert_pose(snapshot_to_map) @ leveled_to_map
                has_arrived |= snapshot.classify_space(hit_points, pose, _MAX_RAY_GAP_M[True]) == FREE
            changes[is_hit] = -2 * has_arrived  # reverses the hit
        else:
            changes = is_near_hit.astype(np.int8) - is_free
        evidence = voxels["evidence"]
        evidence[indices] = (evidence[indices] + changes).clip(_MIN_EVIDENCE, _MAX_EVIDENCE[is_movable])

    def _find_stationary(self, voxels: Any) -> BoolArray:
        """Return the mask of the movable `voxels` whose column was occupied for long, and is mostly not carved.

        Rays cannot carve every voxel of a trail, such as those against the sky.
        """
        cells = np.floor(voxels["position"] / _COLUMN_SIZE_M).astype(np.int64)
        columns = np.unique(cells, axis=0, return_inverse=True)[1].reshape(-1)
        hit_counts = voxels["hit_count"]
        support = np.bincount(columns, np.where(voxels["evidence"] > 0, hit_counts, -hit_counts.astype(np.int64)))
        max_hit_counts = np.zeros(len(support), np.int64)
        np.maximum.at(max_hit_counts, columns, hit_counts)
        min_hit_count = min(_MIN_STATIONARY_SCAN_COUNT, (self.scan_count + 1) // 2)
        is_stationary: BoolArray = (support > 0) & (max_hit_counts >= min_hit_count)
        return is_stationary.take(columns)
