"""Ray casting against boxes, ellipsoids and cylinders.

A primitive is a row of 16 float32 values: a row-major 3 x 4 matrix with orthogonal axes that transforms a unit shape
(which spans -1..1 on each axis), the shape, and the three fields of its `Material`.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.random import Generator
from numpy.typing import ArrayLike

from lidar_seg_ros.common.arrays import FloatArray, IntArray
from lidar_seg_ros.common.jit import jit_serial
from lidar_seg_ros.sensor.angles import compute_azimuth_bins

BOX, ELLIPSOID, CYLINDER = range(3)
_SHAPE_INDEX, _CLASS_ID_INDEX, _PENETRATION_DEPTH_INDEX, _TRANSMITTANCE_INDEX = range(12, 16)
# A primitive is tested only against the rays in the cells of azimuth and z that it overlaps.
_AZIMUTH_BIN_COUNT = 720
_Z_BIN_COUNT = 32  # between -0.5 and 0.5; the outer bins also hold the steeper rays
_RANDOM_SAMPLE_COUNT = 4099  # prime; the samples are reused cyclically

_Vector = tuple[float, float, float]


class Material(NamedTuple):
    class_id: int
    penetration_depth: float = 0.0  # meters; the mean of an exponential distribution
    transmittance: float = 0.0  # the probability that a ray passes through


def make_primitive(
    shape: int, center: ArrayLike, half_size: ArrayLike, material: Material, pitch_rad: float = 0.0
) -> FloatArray:
    """Return a primitive that is axis-aligned, except that `pitch_rad` lowers its +x end."""
    cos, sin = math.cos(pitch_rad), math.sin(pitch_rad)
    axes = np.multiply(((cos, 0, sin), (0, 1, 0), (-sin, 0, cos)), half_size)
    return _pack_primitive(axes, center, shape, material)


def make_cylinder(start: ArrayLike, end: ArrayLike, radius: float, material: Material) -> FloatArray:
    """Return a cylinder whose axis runs from `start` to `end`."""
    half_axis = np.subtract(end, start) / 2
    half_length = np.linalg.norm(half_axis)
    # A Householder reflection is an orthogonal matrix; the last column of this one is parallel to the axis.
    normal = half_axis / half_length + [0, 0, math.copysign(1, half_axis[2])]
    axes = (np.eye(3) - 2 * np.outer(normal, normal) / (normal @ normal)) * [radius, radius, half_length]
    return _pack_primitive(axes, np.add(start, half_axis), CYLINDER, material)


def _pack_primitive(axes: FloatArray, center: ArrayLike, shape: int, material: Material) -> FloatArray:
    primitive = np.empty(16, np.float32)
    primitive[:12].reshape(3, 4)[:, :3] = axes
    primitive[3:12:4] = center
    primitive[12:] = shape, *material
    return primitive


def transform_assets(
    assets: Sequence[FloatArray], positions: FloatArray, headings: FloatArray, scales: FloatArray | None = None
) -> FloatArray:
    """Scale A assets by (A, 3) `scales`, rotate them about z by (A,) `headings` in radians, and add (A, 3) `positions`.

    An asset with unequal scales must keep orthogonal axes under them.
    Returns the (P, 16) primitives of all assets.
    """
    primitives: FloatArray = np.concatenate([np.empty((0, 16), np.float32), *assets])
    asset_indices = np.repeat(np.arange(len(assets)), [len(asset) for asset in assets])
    if scales is not None:
        primitives[:, :12] *= scales.astype(np.float32).repeat(4, axis=1)[asset_indices]
    cos, sin = np.cos(headings)[asset_indices, None], np.sin(headings)[asset_indices, None]
    x, y = primitives[:, :4], primitives[:, 4:8]
    primitives[:, :4], primitives[:, 4:8] = cos * x - sin * y, sin * x + cos * y
    primitives[:, 3:12:4] += positions[asset_indices]
    return primitives


def compute_ray_directions(elevations: FloatArray, azimuths: FloatArray) -> FloatArray:
    """Return (N, 3) float32 unit vectors. The angles are in radians, and are broadcast against each other."""
    elevations, azimuths = elevations.astype(np.float32), azimuths.astype(np.float32)
    horizontal = np.cos(elevations)
    components = np.broadcast_arrays(horizontal * np.cos(azimuths), horizontal * np.sin(azimuths), np.sin(elevations))
    return np.stack(components, axis=-1).reshape(-1, 3)


def sample_exponentials(rng: Generator) -> FloatArray:
    """Return the standard exponential float32 samples for one ray casting kernel call."""
    return rng.standard_exponential(_RANDOM_SAMPLE_COUNT, np.float32)


def cast_rays(
    primitives: FloatArray,
    origin: FloatArray,
    rays: FloatArray,
    ranges: FloatArray,
    class_ids: IntArray,
    rng: Generator,
) -> None:
    """Overwrite (N,) `ranges` and `class_ids` with the nearest hit of each ray that is within its range.

    `primitives` is (P, 16), and `rays` holds (N, 3) unit vectors from the (3,) `origin`.
    """
    rays = np.ascontiguousarray(rays, np.float32)
    order, cell_starts = _sort_rays(rays, compute_azimuth_bins(rays, _AZIMUTH_BIN_COUNT))
    # In float32, rounding errors would exceed the radius of a thin, distant pole.
    primitives, origin = primitives.astype(float), origin.astype(float)
    _cast_sorted_rays(primitives, origin, rays, order, cell_starts, ranges, class_ids, sample_exponentials(rng))


@jit_serial
def _get_z_bin(z: float) -> int:
    return int(min(max((z + 0.5) * _Z_BIN_COUNT, 0.0), _Z_BIN_COUNT - 1.0))


@jit_serial
def _sort_rays(rays: FloatArray, azimuth_bins: IntArray) -> tuple[IntArray, IntArray]:
    """Counting-sort the rays by cell. Returns the (N,) order, and the offset in it at which each cell starts."""
    cells = np.empty(len(rays), np.uint32)
    offsets = np.zeros(_AZIMUTH_BIN_COUNT * _Z_BIN_COUNT + 2, np.uint32)
    for i in range(len(rays)):
        cells[i] = azimuth_bins[i] * _Z_BIN_COUNT + _get_z_bin(rays[i, 2])
        offsets[cells[i] + 2] += 1
    total = np.uint32(0)
    for cell in range(len(offsets)):
        total += offsets[cell]
        offsets[cell] = total
    order = np.empty(len(rays), np.uint32)
    for i in range(len(rays)):
        order[offsets[cells[i] + 1]] = i
        offsets[cells[i] + 1] += 1
    return order, offsets


@jit_serial
def _cast_sorted_rays(
    primitives: FloatArray,
    origin: FloatArray,
    rays: FloatArray,
    order: IntArray,
    cell_starts: IntArray,
    ranges: FloatArray,
    class_ids: IntArray,
    random_samples: FloatArray,
) -> None:
    sample_index = 0
    for primitive in primitives:
        x, y, z = primitive[3] - origin[0], primitive[7] - origin[1], primitive[11] - origin[2]
        first_bin, last_bin, min_range, min_z, max_z = _compute_ray_bounds(primitive, x, y, z)
        # a, b and c are the rows of the matrix that maps into the frame of the unit shape.
        a = _invert_axis((primitive[0], primitive[4], primitive[8]))
        b = _invert_axis((primitive[1], primitive[5], primitive[9]))
        c = _invert_axis((primitive[2], primitive[6], primitive[10]))
        local_origin = -_dot(a, (x, y, z)), -_dot(b, (x, y, z)), -_dot(c, (x, y, z))
        # A standard exponential sample is below this threshold with a probability equal to the transmittance.
        hit_threshold = -np.log1p(-primitive[_TRANSMITTANCE_INDEX])
        first_z_bin, last_z_bin = _get_z_bin(min_z), _get_z_bin(max_z)
        for unwrapped_bin in range(first_bin, last_bin + 1):
            cell = unwrapped_bin % _AZIMUTH_BIN_COUNT * _Z_BIN_COUNT
            for offset in range(cell_starts[cell + first_z_bin], cell_starts[cell + last_z_bin + 1]):
                i = order[offset]
                if (ranges[i] > min_range) & (rays[i, 2] >= min_z) & (rays[i, 2] <= max_z):
                    ray = rays[i, 0], rays[i, 1], rays[i, 2]
                    local_ray = _dot(a, ray), _dot(b, ray), _dot(c, ray)
                    t_near, t_far = _intersect_primitive(primitive[_SHAPE_INDEX], local_origin, local_ray)
                    if 0 < t_near <= t_far:
                        sample_index = (sample_index + 2) % (_RANDOM_SAMPLE_COUNT - 1)
                        t_hit = t_near + primitive[_PENETRATION_DEPTH_INDEX] * random_samples[sample_index]
                        if t_hit <= t_far and t_hit < ranges[i] and random_samples[sample_index + 1] >= hit_threshold:
                            ranges[i] = t_hit
                            class_ids[i] = primitive[_CLASS_ID_INDEX]


@jit_serial
def _dot(u: _Vector, v: _Vector) -> float:
    return u[0] * v[0] + u[1] * v[1] + u[2] * v[2]


@jit_serial
def _invert_axis(axis: _Vector) -> _Vector:
    """Return the row of the inverse matrix that corresponds to the column `axis`. The columns must be orthogonal."""
    squared_norm = _dot(axis, axis)
    return axis[0] / squared_norm, axis[1] / squared_norm, axis[2] / squared_norm


@jit_serial
def _compute_ray_bounds(primitive: FloatArray, x: float, y: float, z: float) -> tuple[int, int, float, float, float]:
    """Bound the rays that can hit a primitive centered at (x, y, z) relative to the ray origin.

    Returns the first and last azimuth bin (unwrapped), the minimum range, and the minimum and maximum z of a direction.
    """
    min_pseudo_angle, max_pseudo_angle = 0.0, 0.0
    squared_radius = 0.0
    for corner in range(8):
        i, j, k = (corner & 1) * 2 - 1, (corner & 2) - 1, (corner & 4) // 2 - 1
        dx = i * primitive[0] + j * primitive[1] + k * primitive[2]
        dy = i * primitive[4] + j * primitive[5] + k * primitive[6]
        across, along = x * dy - y * dx, x * (x + dx) + y * (y + dy)
        # A pseudo-angle in -2..2 orders the corners without an arctangent for each.
        pseudo_angle = math.copysign(1 - along / (abs(along) + abs(across) + 1e-12), across)
        min_pseudo_angle, max_pseudo_angle = min(min_pseudo_angle, pseudo_angle), max(max_pseudo_angle, pseudo_angle)
        squared_radius = max(squared_radius, dx * dx + dy * dy)
    min_angle, max_angle = _convert_pseudo_angle(min_pseudo_angle), _convert_pseudo_angle(max_pseudo_angle)
    radius, distance = math.sqrt(squared_radius), math.sqrt(x * x + y * y)
    center_azimuth = math.atan2(y, x)
    bins_per_radian = _AZIMUTH_BIN_COUNT / math.tau
    first_bin = math.floor((center_azimuth + min_angle) * bins_per_radian)
    last_bin = math.ceil((center_azimuth + max_angle) * bins_per_radian)
    if max_angle - min_angle >= math.pi or distance < 1e-4:
        first_bin, last_bin = 0, _AZIMUTH_BIN_COUNT - 1
    min_range, max_range = max(distance - radius, 1e-3), distance + radius
    half_height = abs(primitive[8]) + abs(primitive[9]) + abs(primitive[10])
    min_z = (z - half_height) / math.hypot(z - half_height, min_range if z < half_height else max_range)
    max_z = (z + half_height) / math.hypot(z + half_height, min_range if z > -half_height else max_range)
    return first_bin, last_bin, min_range, min_z, max_z


@jit_serial
def _convert_pseudo_angle(pseudo_angle: float) -> float:
    """Return the angle in radians."""
    along = 1 - abs(pseudo_angle)
    return math.atan2(math.copysign(1 - abs(along), pseudo_angle), along)


@jit_serial
def _intersect_primitive(shape: float, origin: _Vector, ray: _Vector) -> tuple[float, float]:
    """Return the entry and exit parameters (t_near, t_far) of a ray in a unit shape; t_near > t_far is a miss."""
    if shape == ELLIPSOID:
        return _solve_quadratic(_dot(ray, ray), _dot(ray, origin), _dot(origin, origin))
    z_near, z_far = _intersect_slab(origin[2], ray[2])
    if shape == CYLINDER:
        ray_xy = ray[0], ray[1], 0.0
        origin_xy = origin[0], origin[1], 0.0
        xy_near, xy_far = _solve_quadratic(_dot(ray_xy, ray_xy), _dot(ray_xy, origin_xy), _dot(origin_xy, origin_xy))
        return max(z_near, xy_near), min(z_far, xy_far)
    x_near, x_far = _intersect_slab(origin[0], ray[0])
    y_near, y_far = _intersect_slab(origin[1], ray[1])
    return max(z_near, x_near, y_near), min(z_far, x_far, y_far)


@jit_serial
def _intersect_slab(origin: float, direction: float) -> tuple[float, float]:
    """Return the interval of t in which -1 <= origin + t * direction <= 1."""
    t0, t1 = (-1 - origin) / direction, (1 - origin) / direction
    return min(t0, t1), max(t0, t1)


@jit_serial
def _solve_quadratic(a: float, b: float, c: float) -> tuple[float, float]:
    """Return the ascending roots of a t^2 + 2 b t + c = 1, or (inf, -inf) unless there are two."""
    discriminant = b * b - a * (c - 1)
    if discriminant > 0:
        return (-b - math.sqrt(discriminant)) / a, (-b + math.sqrt(discriminant)) / a
    return math.inf, -math.inf
