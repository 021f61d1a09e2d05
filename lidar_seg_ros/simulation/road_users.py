"""Asset generators for people and cycles of random size and pose. Each stands on the origin, facing +x."""

from collections.abc import Iterator

import numpy as np
from numpy.random import Generator

from lidar_seg_ros.common.arrays import FloatArray
from lidar_seg_ros.common.class_ids import ClassId
from lidar_seg_ros.simulation.asset_cache import sample_assets
from lidar_seg_ros.simulation.ray_casting import (
    BOX,
    ELLIPSOID,
    Material,
    make_cylinder,
    make_primitive,
    transform_assets,
)


def make_person(rng: Generator) -> Iterator[FloatArray]:
    uniform = rng.uniform
    material = Material(ClassId.PERSON, 0.01, uniform(0, 0.1))
    scale = uniform(0.65, 0.85) if rng.random() < 0.06 else uniform(0.88, 1.1)
    stride = uniform(0, 0.38) * (rng.random() < 0.7)
    hip = np.array([0, 0, 0.92 * scale])
    foot_x = 0.0
    if rng.random() < 0.05:  # sitting or crouching
        hip[2], foot_x, stride = uniform(0.3, 0.5), uniform(0.1, 0.45), 0
    feet = [
        np.array([foot_x + side * stride + uniform(-0.05, 0.05), side * uniform(0.07, 0.16), uniform(0, 0.1)])
        for side in (-1, 1)
    ]
    hands = [
        hip
        + np.array(
            [uniform(0.1, 0.4), side * uniform(0.05, 0.25), uniform(0.1, 0.5)]
            if rng.random() < 0.25
            else [-side * stride * 0.7, side * uniform(0.22, 0.3), -0.08]
        )
        for side in (-1, 1)
    ]
    yield from _make_body(hip, uniform(-0.05, 0.2), feet, hands, scale, material, rng)
    if rng.random() < 0.3:  # coat or skirt
        half_size = np.array([uniform(0.16, 0.22), uniform(0.2, 0.27), uniform(0.35, 0.6)]) * scale
        yield make_primitive(ELLIPSOID, hip, half_size, material)
    if rng.random() < 0.2:  # bag
        center = hands[0] - [0, 0.04, uniform(0, 0.25)]
        yield make_primitive(ELLIPSOID, center, (uniform(0.12, 0.22), uniform(0.05, 0.1), uniform(0.12, 0.2)), material)


def make_group(rng: Generator) -> Iterator[FloatArray]:
    """Yield two to five people, walking in rows of up to three or standing in a circle."""
    count = int(rng.integers(2, 6))
    indices = np.arange(count)
    if rng.random() < 0.65:
        x, y = indices // 3 * rng.uniform(-1.4, -0.8), (indices % 3 - 1) * rng.uniform(0.55, 0.8)
        headings = np.zeros(count)
    else:
        headings = indices * 2 * np.pi / count
        x, y = -(0.3 + 0.1 * count) * np.array([np.cos(headings), np.sin(headings)])
    positions = np.column_stack([x + rng.normal(0, 0.15, count), y, np.zeros(count)])
    people = sample_assets(make_person, count, rng)
    yield from transform_assets(people, positions, headings + rng.normal(0, 0.2, count))


def make_lying_person(rng: Generator) -> Iterator[FloatArray]:
    """Yield a person who lies along x, on the back, front or side."""
    roll = rng.choice([0, 0, 1, 2, 3]) * np.pi / 2
    cos, sin = np.cos(roll), np.sin(roll)
    rotation = np.array([[0, 0, -1], [sin, cos, 0], [cos, -sin, 0]], np.float32)
    for primitive in sample_assets(make_person, 1, rng)[0]:
        matrix = rotation @ primitive[:12].reshape(3, 4)
        matrix[:, 3] += 0.85, 0, 0.13 + 0.07 * abs(sin)
        yield np.append(matrix, primitive[12:])


def _make_body(
    hip: FloatArray,
    lean_rad: float,
    feet: list[FloatArray],
    hands: list[FloatArray],
    scale: float,
    material: Material,
    rng: Generator,
) -> Iterator[FloatArray]:
    uniform = rng.uniform
    width_scale = scale * uniform(0.9, 1.35)
    spine = np.array([np.sin(lean_rad), 0, np.cos(lean_rad)]) * scale
    for spine_offset, half_width in ((0.05, 0.17), (0.22, 0.17), (0.4, 0.19)):
        half_size = 0.125 * width_scale, half_width * width_scale, 0.2 * scale
        yield make_primitive(ELLIPSOID, hip + spine_offset * spine, half_size, material)
    head = hip + 0.7 * spine + [0.02, 0, 0]
    yield make_primitive(ELLIPSOID, head, np.array([0.105, 0.09, 0.135]) * uniform(0.95, 1.2), material)
    for side, foot, hand in zip((-1, 1), feet, hands, strict=True):
        hip_joint = hip + np.array([0, side * 0.08, 0])
        shoulder = hip + 0.5 * spine + [0, side * 0.19 * width_scale, 0]
        knee_offset = np.sqrt(max((0.45 * scale) ** 2 - ((hip_joint - foot) ** 2).sum() / 4, 0))
        knee = (hip_joint + foot) / 2 + [knee_offset + uniform(0, 0.05), 0, 0]
        elbow = (shoulder + hand) / 2 + [-0.05, side * 0.04, -0.04]
        limbs = (hip_joint, knee, 0.085), (knee, foot, 0.062), (shoulder, elbow, 0.052), (elbow, hand, 0.042)
        for start, end, radius in limbs:
            yield make_cylinder(start, end, radius * width_scale, material)
    if rng.random() < 0.25:  # backpack
        center = hip + 0.33 * spine - [0.18, 0, 0]
        yield make_primitive(ELLIPSOID, center, (uniform(0.09, 0.14), 0.17, uniform(0.18, 0.26)), material)


def make_cycle(rng: Generator) -> Iterator[FloatArray]:
    """Yield a bicycle or a motorcycle, with or without a rider."""
    return _make_cycle(rng.random() < 0.35, rng.random() < 0.4, rng)


def make_parked_bicycles(rng: Generator) -> Iterator[FloatArray]:
    """Yield two to six bicycles side by side, in a row along x."""
    count = int(rng.integers(2, 7))
    bicycles = sample_assets(_make_bicycle, count, rng)
    positions = np.outer((np.arange(count) - count / 2) * rng.uniform(0.5, 1), [1, 0, 0])
    yield from transform_assets(bicycles, positions, rng.normal(np.pi / 2, 0.15, count))


def _make_bicycle(rng: Generator) -> Iterator[FloatArray]:
    return _make_cycle(is_motorcycle=False, has_rider=False, rng=rng)


def _make_cycle(is_motorcycle: bool, has_rider: bool, rng: Generator) -> Iterator[FloatArray]:
    uniform = rng.uniform
    if is_motorcycle:
        class_id = ClassId.MOTORCYCLIST if has_rider else ClassId.MOTORCYCLE
    else:
        class_id = ClassId.BICYCLIST if has_rider else ClassId.BICYCLE
    material = Material(class_id, 0.01)
    wheel_radius = uniform(0.27, 0.36)
    half_wheelbase = uniform(0.6, 0.75) if is_motorcycle else uniform(0.5, 0.57)
    saddle = np.array([-0.25, 0, uniform(0.75, 0.85) if is_motorcycle else uniform(0.85, 1)])
    handlebar = np.array([half_wheelbase - 0.2, 0, uniform(0.95, 1.12)])
    wheel_material = Material(class_id, 0, 0.1 if is_motorcycle else uniform(0.4, 0.7))
    tire_half_width = 0.06 if is_motorcycle else 0.025
    for x in (-half_wheelbase, half_wheelbase):
        yield make_cylinder(
            (x, -tire_half_width, wheel_radius), (x, tire_half_width, wheel_radius), wheel_radius, wheel_material
        )
    yield make_cylinder(handlebar - [0, 0.3, 0], handlebar + np.array([0, 0.3, 0]), 0.03, material)
    crank = np.array([-0.08, 0, 0.3])
    front_hub, rear_hub = (half_wheelbase, 0, wheel_radius), (-half_wheelbase, 0, wheel_radius)
    for start, end in ((handlebar, front_hub), (crank, saddle), (crank, handlebar), (saddle, rear_hub)):
        yield make_cylinder(start, end, 0.035, material)
    yield make_primitive(ELLIPSOID, saddle, (0.45, 0.18, 0.12) if is_motorcycle else (0.14, 0.09, 0.05), material)
    if is_motorcycle:  # engine and fairing
        yield make_primitive(ELLIPSOID, (-0.1, 0, 0.5), (uniform(0.5, 0.8), uniform(0.18, 0.28), 0.27), material)
        yield make_primitive(
            ELLIPSOID, (half_wheelbase - 0.15, 0, 0.75), (0.2, uniform(0.15, 0.27), uniform(0.2, 0.45)), material
        )
    if rng.random() < 0.35:  # basket or top case
        yield make_primitive(BOX, (-half_wheelbase, 0, uniform(0.8, 1)), (0.17, 0.16, 0.1), material)
    if has_rider:
        pedal_offset = np.array([uniform(-0.15, 0.15), 0.2, uniform(-0.15, 0.15)])
        feet = [crank - pedal_offset, crank + pedal_offset]
        hands = [handlebar + np.array([0, side * 0.26, 0]) for side in (-1, 1)]
        hip = saddle + np.array([0, 0, 0.08])
        yield from _make_body(hip, uniform(0.1, 0.7), feet, hands, uniform(0.92, 1.08), material, rng)
