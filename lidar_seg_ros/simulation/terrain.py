"""The ground of a town: roads, curbs, verges, sidewalks and the lots behind them. The road's edge is at z = 0.

Each road has two sides, left and then right, and each side is a periodic row of lots. A position on a side is a station
(meters along the road's initial tangent) and a curb distance (meters, negative on the road).
"""

import math
from typing import NamedTuple

import numpy as np
from numpy.random import Generator

from lidar_seg_ros.common.arrays import FloatArray, IntArray
from lidar_seg_ros.common.class_ids import ClassId
from lidar_seg_ros.common.jit import jit_serial
from lidar_seg_ros.simulation.land_use import LandUse, sample_land_use

LOT_COUNT = 16  # per side; lot LOT_COUNT // 2 starts at station 0
# The columns of `Terrain.lots`. From the curb outward, a lot has a verge, a sidewalk, a yard and a field; an end is a
# curb distance. The driveway crosses the verge and the yard at the lot's lowest stations.
VERGE_END, SIDEWALK_END, YARD_END, DRIVEWAY_WIDTH, VERGE_CLASS = range(5)
_YARD_CLASS, _DRIVEWAY_CLASS, _CURB_HEIGHT, _YARD_STEP, _SLOPE, _GRASS_HEIGHT = range(5, 11)
_ROAD, _PARKING, _SIDEWALK = ClassId.ROAD.value, ClassId.PARKING.value, ClassId.SIDEWALK.value
_TERRAIN = ClassId.TERRAIN.value
_NOISE_SIZE = 64  # a power of 2
_MAX_ITERATION_COUNT = 10
_HEIGHT_TOLERANCE_M = 0.008
_MAX_ROAD_STEP_M = 0.8


class Terrain(NamedTuple):
    """R roads, which are circular arcs. Lengths are in meters."""

    # (R, 9): a point's x and y, the heading there, its cosine and sine, the radius (positive for a left turn), the half
    # width, the station at which the road starts, and the lot length.
    roads: FloatArray
    lots: FloatArray  # (2 R, LOT_COUNT, 11)
    noise: FloatArray  # (_NOISE_SIZE, _NOISE_SIZE) standard normal values, for unevenness
    corner_radius: float  # of the curbs at a junction
    camber: float  # the road's slope at the curb
    pavement_unevenness: float  # standard deviations of the height
    soil_unevenness: float


def sample_terrain(rng: Generator) -> tuple[Terrain, LandUse]:
    """Sample one to four roads and the land use of their sides. The origin is on the first road, or next to it."""
    uniform = rng.uniform
    half_width = uniform(2.2, 4.5) if rng.random() < 0.6 else uniform(4, 9)
    road_y = uniform(-1, 1) * (half_width - 1.2 if rng.random() < 0.85 else half_width + 3)
    radius = _sample_radius(rng)
    roads = [_make_road(0, road_y, 0, radius, half_width, False, rng)]
    if rng.random() < 0.15:  # a second carriageway behind a median
        offset = rng.choice([-1, 1]) * (2 * half_width + uniform(1, 6))
        roads.append(_make_road(0, road_y + offset, 0, radius - offset, half_width, False, rng))
    for _ in range(rng.integers(3)):
        heading = rng.choice([-1, 1]) * rng.normal(np.pi / 2, 0.25)
        is_t_junction = rng.random() < 0.6
        roads.append(
            _make_road(uniform(-40, 40), road_y, heading, _sample_radius(rng), uniform(2, 6), is_t_junction, rng)
        )
    land_use = sample_land_use(2 * len(roads), rng)
    terrain = Terrain(
        roads=np.array(roads),
        lots=_sample_lots(land_use, rng),
        noise=rng.standard_normal((_NOISE_SIZE, _NOISE_SIZE)),
        corner_radius=uniform(1, 9),
        camber=uniform(0, 0.065),
        pavement_unevenness=uniform(0.003, 0.045),
        soil_unevenness=uniform(0.1, 0.36) ** 2,
    )
    return terrain, land_use


def _sample_radius(rng: Generator) -> float:
    return float(rng.choice([-1, 1]) * (1e4 if rng.random() < 0.6 else rng.uniform(60, 300)))


def _make_road(
    x: float, y: float, heading: float, radius: float, half_width: float, is_t_junction: bool, rng: Generator
) -> list[float]:
    start_station = 0 if is_t_junction else -1e3
    return [x, y, heading, math.cos(heading), math.sin(heading), radius, half_width, start_station, rng.uniform(11, 24)]


def _sample_lots(land_use: LandUse, rng: Generator) -> FloatArray:
    uniform, random = rng.uniform, rng.random
    side_shape = len(land_use.verge), 1
    lot_shape = len(land_use.verge), LOT_COUNT
    lots = np.empty((*lot_shape, 11))

    # A verge is a strip of grass, or parking bays that alternate with islands.
    has_bays = random(side_shape) < land_use.parking_bays
    bay_depths = np.where(random(side_shape) < 0.75, uniform(1.9, 2.5, side_shape), 5)
    verge_widths = uniform(0.8, 2, side_shape) ** 2 * (random(side_shape) < land_use.verge)
    lots[..., VERGE_END] = np.where(has_bays, bay_depths, verge_widths)
    island_classes = np.where(random(lot_shape) < 0.8, _TERRAIN, _SIDEWALK)
    lots[..., VERGE_CLASS] = np.where(has_bays & (random(lot_shape) < 0.75), _PARKING, island_classes)
    sidewalk_widths = 1.1 + land_use.sidewalk_width_m * random(side_shape) + uniform(0, 0.3, lot_shape)
    lots[..., SIDEWALK_END] = lots[..., VERGE_END] + sidewalk_widths * (random(side_shape) < land_use.sidewalk)

    is_paved = random(lot_shape) < land_use.paved_yard * uniform(0.3, 1.5, side_shape)
    paved_classes = np.where(random(lot_shape) < 0.7, _SIDEWALK, _PARKING)
    lots[..., _YARD_CLASS] = np.where(is_paved, paved_classes, _TERRAIN)
    lots[..., YARD_END] = lots[..., SIDEWALK_END] + uniform(6, 28, lot_shape)
    lots[..., DRIVEWAY_WIDTH] = uniform(2.5, 6, lot_shape) * (random(lot_shape) < land_use.driveway)
    lots[..., _DRIVEWAY_CLASS] = np.where(random(lot_shape) < 0.75, _SIDEWALK, _PARKING)
    curb_heights = uniform(0.055, 0.19) * uniform(0.8, 1.2, side_shape)
    lots[..., _CURB_HEIGHT] = curb_heights * np.where(random(side_shape) < land_use.curb, 1, uniform(0, 0.35))
    lots[..., _YARD_STEP] = uniform(-0.02, 0.07, lot_shape) + uniform(0, 0.3, lot_shape) * (random(lot_shape) < 0.1)
    lots[..., _SLOPE] = rng.normal(0.3 * land_use.slope_std, land_use.slope_std) + rng.normal(0, 0.008, lot_shape)
    lots[..., _GRASS_HEIGHT] = np.exp(rng.normal(-4.7, 0.8, side_shape) + rng.normal(0, 0.5, lot_shape))
    return lots


def convert_stations(
    terrain: Terrain, side_indices: IntArray, stations: FloatArray, curb_distances: FloatArray
) -> FloatArray:
    """Return the (N, 2) positions of (N,) `stations` and `curb_distances` on the sides `side_indices`."""
    x, y, _, cos, sin, radius, half_width, _, _ = terrain.roads[side_indices // 2].T
    offsets = (1 - 2 * (side_indices % 2)) * (half_width + curb_distances)
    lateral = radius - np.copysign(np.sqrt(np.maximum((radius - offsets) ** 2 - stations**2, 0)), radius)
    return np.column_stack([x + stations * cos - lateral * sin, y + stations * sin + lateral * cos])


@jit_serial
def query_terrain(
    terrain: Terrain, positions: FloatArray
) -> tuple[FloatArray, FloatArray, FloatArray, FloatArray, IntArray]:
    """Return the (N,) curb distances, headings, heights, mean grass heights and class ids at (N, 2) `positions`.

    A heading is in radians and parallel to the curb, with the road on the right.
    """
    roads, lots, noise, corner_radius = terrain.roads, terrain.lots, terrain.noise, terrain.corner_radius
    results = np.empty((4, len(positions)))
    class_ids = np.empty(len(positions), np.int32)
    for i in range(len(positions)):
        x, y = positions[i, 0], positions[i, 1]
        distance = nearest_distance = 1e6
        side, station = 0, 0.0
        for road in range(len(roads)):
            dx, dy, radius = x - roads[road, 0], y - roads[road, 1], roads[road, 5]
            u = dx * roads[road, 3] + dy * roads[road, 4]
            v = dy * roads[road, 3] - dx * roads[road, 4] - radius
            offset = radius - math.copysign(math.sqrt(u * u + v * v), radius)
            road_distance = max(abs(offset) - roads[road, 6], roads[road, 7] - u)
            if road_distance < nearest_distance:
                nearest_distance, side, station = road_distance, 2 * road + (offset < 0), u
            is_corner = abs(roads[road, 4]) > 0.1  # a parallel carriageway forms none
            if is_corner and 0 < road_distance < corner_radius and 0 < distance < corner_radius:
                a, b = corner_radius - road_distance, corner_radius - distance
                distance = corner_radius - math.sqrt(a * a + b * b)
            else:
                distance = min(distance, road_distance)

        class_id, grass_height = _ROAD, 0.0
        height = terrain.pavement_unevenness * _interpolate_noise(noise, 0.25 * x, 0.25 * y)
        if distance < 0:
            height += terrain.camber * -distance * 4 / (4 - distance)
        else:
            lot_length = roads[side // 2, 8]
            lot_number = math.floor(station / lot_length)
            lot = (lot_number + LOT_COUNT // 2) % LOT_COUNT
            is_driveway = station - lot_number * lot_length < lots[side, lot, DRIVEWAY_WIDTH]
            curb_height = lots[side, lot, _CURB_HEIGHT]
            yard_distance = distance - lots[side, lot, SIDEWALK_END]
            if distance < lots[side, lot, VERGE_END]:
                class_id = int(lots[side, lot, VERGE_CLASS])
                class_id = _SIDEWALK if is_driveway and class_id == _TERRAIN else class_id
            elif yard_distance < 0:
                class_id = _SIDEWALK
            elif distance < lots[side, lot, YARD_END]:
                class_id = int(lots[side, lot, _DRIVEWAY_CLASS if is_driveway else _YARD_CLASS])
            else:
                class_id = _TERRAIN
            if class_id == _PARKING and yard_distance < 0:
                curb_height *= 0.15
            elif is_driveway:
                curb_height *= min(0.3 + 0.5 * distance, 1.0)
            height += curb_height + (0.018 + 0.25 * lots[side, lot, _SLOPE]) * min(distance, distance - yard_distance)
            bumps = _interpolate_noise(noise, 1.7 * x, 1.7 * y)
            slope_height = lots[side, lot, _SLOPE] * min(max(yard_distance, 0.0), 10.0)
            if class_id == _TERRAIN:
                swell = _interpolate_noise(noise, 0.37 * y, 0.37 * x) * min(0.3 + 0.4 * abs(yard_distance), 1.0)
                step = lots[side, lot, _YARD_STEP] if yard_distance > 0 else 0.02
                height += step + slope_height + terrain.soil_unevenness * (swell + 0.27 * bumps)
                grass_height = lots[side, lot, _GRASS_HEIGHT] * (0.6 + 0.8 * bumps * bumps)
            else:
                height += 0.4 * slope_height + 0.25 * terrain.pavement_unevenness * bumps
        heading = roads[side // 2, 2] + station / roads[side // 2, 5] + side % 2 * math.pi
        results[0, i], results[1, i], results[2, i], results[3, i] = distance, heading, height, grass_height
        class_ids[i] = class_id
    return results[0], results[1], results[2], results[3], class_ids


@jit_serial
def _interpolate_noise(noise: FloatArray, x: float, y: float) -> float:
    """Interpolate the periodic grid `noise` bilinearly at the cell coordinates `x` and `y`."""
    row, column = math.floor(x), math.floor(y)
    s, t = x - row, y - column
    mask = _NOISE_SIZE - 1
    near = noise[row & mask, column & mask] * (1 - t) + noise[row & mask, (column + 1) & mask] * t
    far = noise[(row + 1) & mask, column & mask] * (1 - t) + noise[(row + 1) & mask, (column + 1) & mask] * t
    return float(near * (1 - s) + far * s)


@jit_serial
def intersect_ground(
    terrain: Terrain, origin: FloatArray, rays: FloatArray, max_range: float, random_samples: FloatArray
) -> tuple[FloatArray, IntArray]:
    """Return the (N,) float32 ranges and int32 class ids of (N, 3) unit `rays`; `max_range` and 0 for a miss.

    Only descending rays hit the ground. `random_samples` are standard exponential, and scale the grass height.
    """
    ranges = np.full(len(rays), max_range, np.float32)
    class_ids = np.zeros(len(rays), np.int32)
    bounds = np.zeros((len(rays), 2), np.float32)  # the ranges known to be above and below the ground, or 0
    active_indices = np.empty(len(rays), np.int64)
    positions = np.empty((len(rays), 2))
    active_count = 0
    for i in range(len(rays)):
        if origin[2] < -rays[i, 2] * max_range:
            ranges[i] = (min(0.07, 0.5 * origin[2]) - origin[2]) / rays[i, 2]
            active_indices[active_count] = i
            active_count += 1
    # Fixed-point iteration converges in about two steps on flat ground; bisection finds the face of a curb.
    for iteration in range(_MAX_ITERATION_COUNT):
        for j in range(active_count):
            i = active_indices[j]
            positions[j, 0] = origin[0] + ranges[i] * rays[i, 0]
            positions[j, 1] = origin[1] + ranges[i] * rays[i, 1]
        curb_distances, _, heights, grass_heights, surface_class_ids = query_terrain(terrain, positions[:active_count])
        active_count = 0
        for j in range(len(heights)):
            i = active_indices[j]
            dz = rays[i, 2]
            clearance = origin[2] + ranges[i] * dz - min(heights[j], origin[2] - 0.05)
            next_range = ranges[i] - clearance / dz
            # The road is smooth, so a short step that cannot reach the curb needs no further iteration.
            is_converged = abs(next_range - ranges[i]) < min(-curb_distances[j], _MAX_ROAD_STEP_M)
            is_converged |= abs(clearance) < _HEIGHT_TOLERANCE_M + grass_heights[j]
            if is_converged or clearance < 0 or bounds[i, 1] == 0:
                class_ids[i] = surface_class_ids[j]
            if is_converged:
                grass_depth = grass_heights[j] * random_samples[i % len(random_samples)] / -dz
                ranges[i] = next_range - min(grass_depth, 0.08 * next_range)
                continue
            bounds[i, int(clearance < 0)] = ranges[i]
            if (
                bounds[i, 0] > 0
                and bounds[i, 1] > 0
                and (iteration > 2 or not bounds[i, 0] < next_range < bounds[i, 1])
            ):
                next_range = (bounds[i, 0] + bounds[i, 1]) / 2
            ranges[i] = next_range
            active_indices[active_count] = i
            active_count += 1
    return ranges, class_ids
