"""A procedural town around the origin, for training."""

from typing import NamedTuple

import numpy as np
from numpy.random import Generator
from numpy.typing import ArrayLike

from lidar_seg_ros.common.arrays import BoolArray, FloatArray, IntArray
from lidar_seg_ros.common.class_ids import ClassId
from lidar_seg_ros.simulation import objects, plants, road_users, scenery, terrain, vehicles
from lidar_seg_ros.simulation.asset_cache import AssetGenerator, sample_assets
from lidar_seg_ros.simulation.ray_casting import cast_rays, sample_exponentials, transform_assets

MAX_RANGE_M = 120.0
_MAX_ASSET_RANGE_M = 75.0
_CANDIDATE_COUNT = 1500  # candidate positions for scattered assets
_SCATTER_RANGE_BOUNDS_M = 2.5, 60.0
_PAVED = ClassId.SIDEWALK, ClassId.PARKING
_ROADSIDE = *_PAVED, ClassId.TERRAIN


class _ScatterRule(NamedTuple):
    generator: AssetGenerator
    max_density: float  # per 100 m2 of eligible ground; a town's density is a random, mostly low fraction of it
    curb_distance_bounds_m: tuple[float, float]
    clearance_m: float  # from the origin; assets of the same rule are at least 1.5 times as far apart
    surface_class_ids: tuple[ClassId, ...] = _ROADSIDE
    heading_std_rad: float = 9.0  # relative to the road


_SCATTER_RULES = (
    _ScatterRule(scenery.make_building, 0.3, (22, 60), 14, heading_std_rad=0.3),
    _ScatterRule(scenery.make_mound, 0.12, (4, 25), 1, (ClassId.TERRAIN,), 0),
    _ScatterRule(scenery.make_overpass, 0.02, (0, 2), 3, heading_std_rad=0.1),
    _ScatterRule(vehicles.make_truck, 0.55, (-9, -3), 6, (ClassId.ROAD,), 0.03),
    _ScatterRule(vehicles.make_truck, 1.5, (-1.7, -1.1), 6, (ClassId.ROAD,), 0.03),
    _ScatterRule(vehicles.make_truck, 0.25, (7, 30), 6, (ClassId.PARKING,), 1),
    _ScatterRule(vehicles.make_car, 1.5, (-9, -2.7), 3.5, (ClassId.ROAD,), 0.06),
    _ScatterRule(vehicles.make_car, 7, (6, 35), 2.5, (ClassId.PARKING,), 1.5),
    _ScatterRule(vehicles.make_car, 0.5, (6, 14), 3, (ClassId.SIDEWALK,), 1.5),
    _ScatterRule(plants.make_tree, 2.2, (3, 70), 1.5, (ClassId.TERRAIN,)),
    _ScatterRule(plants.make_bush, 4, (3, 40), 1, (ClassId.TERRAIN,)),
    _ScatterRule(plants.make_low_plants, 4, (0.7, 15), 1, (ClassId.TERRAIN,)),
    _ScatterRule(scenery.make_post, 4, (0.3, 4), 1, heading_std_rad=1),
    _ScatterRule(objects.make_furniture, 2, (0.4, 10), 1, heading_std_rad=1),
    _ScatterRule(objects.make_debris, 0.7, (-9, 6), 1.5, (ClassId.ROAD, *_PAVED)),
    _ScatterRule(road_users.make_cycle, 0.7, (-2, 8), 1.5, (ClassId.ROAD, *_PAVED), 1),
    _ScatterRule(road_users.make_parked_bicycles, 0.35, (1, 12), 2, _PAVED, 0.8),
    _ScatterRule(road_users.make_person, 2, (0.3, 15), 0.8, _PAVED),
    _ScatterRule(road_users.make_person, 0.12, (-9, 15), 0.8, (ClassId.ROAD, ClassId.TERRAIN)),
    _ScatterRule(road_users.make_group, 0.3, (-2, 15), 2, (ClassId.ROAD, ClassId.SIDEWALK), 1),
    _ScatterRule(road_users.make_lying_person, 0.02, (-9, 6), 2, (ClassId.ROAD, *_PAVED)),
)
# The rules as arrays, with one row for each rule.
_MAX_DENSITIES = np.array([[rule.max_density] for rule in _SCATTER_RULES])
_CLEARANCES_M = np.array([[rule.clearance_m] for rule in _SCATTER_RULES])
_CURB_DISTANCE_BOUNDS_M = np.array([rule.curb_distance_bounds_m for rule in _SCATTER_RULES])
_SURFACE_MASKS = np.array([np.isin(range(ClassId.TERRAIN + 1), rule.surface_class_ids) for rule in _SCATTER_RULES])


class Town:
    """Random terrain, with assets only within `half_width_rad` of the random azimuth `heading` (radians).

    Attributes:
        ground_z: the height of the ground at the origin, in meters.
    """

    def __init__(self, rng: Generator, half_width_rad: float = np.pi) -> None:
        self._rng = rng
        self._half_width_rad = half_width_rad
        self._terrain, self._land_use = terrain.sample_terrain(rng)
        self.heading = rng.uniform(0, 2 * np.pi)
        self.ground_z = max(float(terrain.query_terrain(self._terrain, np.zeros((1, 2)))[2][0]), 0)
        self._assets: list[FloatArray] = []
        self._poses: list[FloatArray] = []  # each (A, 7): position, heading and scales
        self._add_frontages()
        self._add_parked_cars()
        self._add_plant_rows()
        self._scatter_assets()
        poses = np.concatenate([np.empty((0, 7)), *self._poses])
        self._primitives = transform_assets(self._assets, poses[:, :3], poses[:, 3], poses[:, 4:])

    def trace_rays(self, origin: FloatArray, rays: FloatArray) -> tuple[FloatArray, IntArray]:
        """Return the (N,) ranges and class ids of (N, 3) unit `rays`. The class id of a miss is 0."""
        random_samples = sample_exponentials(self._rng)
        ranges, class_ids = terrain.intersect_ground(self._terrain, origin, rays, MAX_RANGE_M, random_samples)
        cast_rays(self._primitives, origin, rays, ranges, class_ids, self._rng)
        return ranges, class_ids

    def _add_frontages(self) -> None:
        """Add each lot's building and boundary, and the barriers that run along a whole side."""
        random, uniform = self._rng.random, self._rng.uniform
        land_use, lots = self._land_use, self._terrain.lots
        lot_shape, side_shape = lots.shape[:2], (len(lots), 1)
        lot_lengths = self._terrain.roads[:, -1:].repeat(2, axis=0)
        centers = (np.arange(terrain.LOT_COUNT) - terrain.LOT_COUNT // 2 + 0.5) * lot_lengths
        sidewalk_ends, driveway_widths = lots[..., terrain.SIDEWALK_END], lots[..., terrain.DRIVEWAY_WIDTH]
        stations, lengths = centers + driveway_widths / 2, lot_lengths - driveway_widths

        setbacks = land_use.max_setback_m * random(side_shape) * uniform(0.6, 1, lot_shape)
        building_lengths = lengths * uniform(land_use.min_frontage_fraction, 1.02, lot_shape)
        building_distances = np.maximum(sidewalk_ends + setbacks, 1)
        mask = random(lot_shape) < land_use.building
        self._add_row(scenery.make_building, mask, stations, building_distances, building_lengths, depth_m=9)

        boundary_distances = np.maximum(sidewalk_ends + 0.1, 1)
        has_boundary = (random(lot_shape) < land_use.lot_boundary) & (setbacks > 1)
        variants = random(lot_shape)  # a fence, both, or a hedge
        self._add_row(scenery.make_fence, has_boundary & (variants < 0.72), stations, boundary_distances, lengths)
        hedge_distances = boundary_distances + uniform(0, 0.7, lot_shape)
        self._add_row(plants.make_hedge, has_boundary & (variants > 0.52), stations, hedge_distances, lengths)

        for side in np.flatnonzero(random(side_shape) < land_use.continuous_barrier):
            generators = scenery.make_wall, scenery.make_fence, scenery.make_guard_rail, plants.make_hedge
            generator = generators[self._rng.integers(len(generators))]
            is_at_curb = generator is scenery.make_guard_rail or random() < 0.2
            distance = uniform(0.4, 1) if is_at_curb else sidewalk_ends[side].max() + 0.3 + 6 * random() ** 3
            mask = (np.arange(len(lots))[:, None] == side) & (random(lot_shape) < 0.92)
            self._add_row(generator, mask, centers, distance, lot_lengths, is_uniform=True)

    def _add_parked_cars(self) -> None:
        random, uniform = self._rng.random, self._rng.uniform
        lots = self._terrain.lots
        row_shape, side_shape = (len(lots), 32), (len(lots), 1)
        verge_ends = lots[:, :1, terrain.VERGE_END]
        has_bays = (lots[..., terrain.VERGE_CLASS] == ClassId.PARKING.value).any(axis=1, keepdims=True)
        is_perpendicular = has_bays & (verge_ends > 4)
        stations = self._sample_stations(np.where(is_perpendicular, 2.6, 5.3), 1.25, row_shape)
        mask = random(row_shape) < uniform(0.2, 1, side_shape)
        bay_distances = verge_ends / 2 + uniform(-0.2, 0.2, row_shape)
        headings = is_perpendicular * np.pi / 2 + np.pi * (random(row_shape) < 0.5) + uniform(-0.05, 0.05, row_shape)
        self._add_row(
            vehicles.make_car, mask & has_bays, stations, bay_distances, headings=headings, surface=ClassId.PARKING
        )
        mask &= ~has_bays & (random(side_shape) < self._land_use.parked_cars)
        curb_distances = np.where(random(side_shape) < 0.75, -1.1, 0) + uniform(-0.2, 0.2, row_shape)
        self._add_row(vehicles.make_car, mask, stations, curb_distances, headings=headings)

    def _add_plant_rows(self) -> None:
        random, uniform = self._rng.random, self._rng.uniform
        lots = self._terrain.lots
        row_shape, side_shape = (len(lots), 48), (len(lots), 1)
        mask = (random(side_shape) < self._land_use.street_trees) & (random(row_shape) < 0.8)
        stations = self._sample_stations(uniform(6, 16, side_shape), 1.2, row_shape)
        tree_distances = np.maximum(lots[:, :1, terrain.VERGE_END] / 2, 0.7)
        self._add_row(plants.make_tree, mask, stations, tree_distances, headings=uniform(0, 7, row_shape))

        mask = random(row_shape) < self._land_use.shrubs * random(side_shape)
        shrub_distances = lots[:, :1, terrain.SIDEWALK_END] + uniform(1.2, 4, side_shape) + uniform(0, 2, row_shape)
        stations = self._sample_stations(1.5, 2.5, row_shape)
        headings = uniform(0, 7, row_shape)
        self._add_row(plants.make_bush, mask, stations, shrub_distances, headings=headings, surface=ClassId.TERRAIN)

    def _sample_stations(
        self, min_spacing_m: FloatArray | float, max_ratio: float, shape: tuple[int, int]
    ) -> FloatArray:
        """Return ascending stations for each side, centered on 0, at 1 to `max_ratio` times `min_spacing_m` apart."""
        stations = np.cumsum(self._rng.uniform(1, max_ratio, shape) * min_spacing_m, axis=1)
        centered_stations: FloatArray = stations - stations[:, -1:] * self._rng.uniform(0.45, 0.55, (shape[0], 1))
        return centered_stations

    def _add_row(
        self,
        generator: AssetGenerator,
        mask: BoolArray,
        stations: ArrayLike,
        curb_distances: ArrayLike,
        lengths: ArrayLike | None = None,
        *,
        headings: ArrayLike = 0.0,
        depth_m: float = 0.0,
        surface: ClassId | None = None,
        is_uniform: bool = False,
    ) -> None:
        """Add an asset for each set element of the (sides, slots) `mask`, to which the other arrays are broadcast.

        Args:
            lengths: in meters, to which assets of length SEGMENT_LENGTH_M are stretched.
            headings: in radians, relative to the road.
            depth_m: the extent away from the road. An asset that would stand on another road is omitted.
            surface: the required class of the ground.
            is_uniform: whether all assets are the same variant.
        """
        side_indices = mask.nonzero()[0]
        if not len(side_indices):
            return
        values = np.empty((4, *mask.shape))
        values[0], values[1], values[2], values[3] = (
            stations,
            curb_distances,
            headings,
            0 if lengths is None else lengths,
        )
        station, distance, heading_offset, length = values[:, mask]
        # The probes are the anchor, both ends and the rear.
        probe_stations = np.concatenate([station, station - length / 2, station + length / 2, station])
        probe_distances = np.concatenate([distance, distance, distance, distance + depth_m])
        probes = terrain.convert_stations(self._terrain, np.tile(side_indices, 4), probe_stations, probe_distances)
        actual_distances, road_headings, heights, _, class_ids = terrain.query_terrain(self._terrain, probes)
        count = len(station)
        is_valid = abs(actual_distances[:count] - distance) < 0.5 + 0.3 * distance.clip(0)
        is_valid &= (actual_distances.reshape(4, -1) > np.minimum(0.6 * distance, distance - 0.5)).all(axis=0)
        x, y = probes[:count].T
        ranges = np.hypot(x, y)
        azimuth_errors = abs((np.arctan2(y, x) - self.heading + np.pi) % (2 * np.pi) - np.pi)
        is_valid &= (azimuth_errors - self._half_width_rad) * ranges < 2 + length / 2 + depth_m
        is_valid &= (ranges < _MAX_ASSET_RANGE_M) & ((ranges > 3) | (length > 0))
        if surface is not None:
            is_valid &= class_ids[:count] == surface.value
        indices = np.flatnonzero(is_valid)
        poses = np.column_stack([x, y, heights[:count], road_headings[:count] + heading_offset])[indices]
        self._add_assets(generator, poses, None if lengths is None else length[indices], is_uniform)

    def _scatter_assets(self) -> None:
        rng = self._rng
        ranges = rng.uniform(*_SCATTER_RANGE_BOUNDS_M, _CANDIDATE_COUNT)
        azimuths = self.heading + rng.uniform(-1, 1, _CANDIDATE_COUNT) * self._half_width_rad
        positions = np.column_stack([ranges * np.cos(azimuths), ranges * np.sin(azimuths)])
        curb_distances, headings, heights, _, class_ids = terrain.query_terrain(self._terrain, positions)
        candidate_poses = np.column_stack([positions, heights, headings])
        # Each candidate represents an area that grows with its range, and receives at most one asset.
        areas = ranges * np.ptp(_SCATTER_RANGE_BOUNDS_M) * 2 * self._half_width_rad / _CANDIDATE_COUNT
        densities = _MAX_DENSITIES * rng.random(_MAX_DENSITIES.shape) ** 1.5 / 100
        is_eligible = _SURFACE_MASKS[:, class_ids] & (ranges > _CLEARANCES_M)
        is_eligible &= (curb_distances > _CURB_DISTANCE_BOUNDS_M[:, :1]) & (
            curb_distances < _CURB_DISTANCE_BOUNDS_M[:, 1:]
        )
        rule_indices = ((is_eligible * densities).cumsum(axis=0) < rng.random(_CANDIDATE_COUNT) / areas).sum(axis=0)
        for rule_index in np.unique(rule_indices[rule_indices < len(_SCATTER_RULES)]):
            rule = _SCATTER_RULES[rule_index]
            indices = np.flatnonzero(rule_indices == rule_index)
            x, y = positions[indices].T
            is_close = (x[:, None] - x) ** 2 + (y[:, None] - y) ** 2 < (1.5 * rule.clearance_m) ** 2
            indices = indices[~(is_close & (indices[:, None] > indices)).any(axis=1)]
            poses = candidate_poses[indices]
            poses[:, 3] += rng.normal(0, rule.heading_std_rad, len(indices))
            self._add_assets(rule.generator, poses)

    def _add_assets(
        self, generator: AssetGenerator, poses: FloatArray, lengths: FloatArray | None = None, is_uniform: bool = False
    ) -> None:
        """Add random variants at (A, 4) `poses` (position and heading), with a random scale or with (A,) `lengths`."""
        count, rng = len(poses), self._rng
        self._assets += sample_assets(generator, 1, rng) * count if is_uniform else sample_assets(generator, count, rng)
        scales = np.ones((count, 3))
        if lengths is None:
            scales *= rng.uniform(0.93, 1.07, (count, 1))
        else:
            scales[:, 0] = lengths / scenery.SEGMENT_LENGTH_M
        self._poses.append(np.concatenate([poses, scales], axis=1))
