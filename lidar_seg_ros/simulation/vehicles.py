"""Asset generators for cars, vans, trucks and buses. Each stands on the origin, facing +x."""

from collections.abc import Iterator

import numpy as np
from numpy.random import Generator

from lidar_seg_ros.common.arrays import FloatArray
from lidar_seg_ros.common.class_ids import ClassId
from lidar_seg_ros.simulation.ray_casting import BOX, CYLINDER, ELLIPSOID, Material, make_cylinder, make_primitive


def make_car(rng: Generator) -> Iterator[FloatArray]:
    """Yield a sedan (`variant` < 0.25), a hatchback or station wagon (< 0.65), an SUV (< 0.85) or a van."""
    uniform = rng.uniform
    variant = rng.random()
    is_sedan, is_van = variant < 0.25, variant >= 0.85
    height = uniform(1.38, 1.55) if variant < 0.65 else uniform(1.85, 2.5) if is_van else uniform(1.58, 1.85)
    half_length = uniform(2.2, 3) if is_van else uniform(2.1, 2.5) if is_sedan else uniform(1.75, 2.4)
    half_width = uniform(0.92, 1.02) if is_van else uniform(0.82, 0.95)
    beltline_z = min(uniform(0.6, 0.66) * height, 1.25)
    floor_z = uniform(0.18, 0.3)
    material = Material(ClassId.CAR, uniform(0.005, 0.025), uniform(0, 0.1))
    glass = Material(ClassId.CAR, 0.02, uniform(0.3, 0.9))

    def make_slab(rear_x: float, front_x: float, bottom_z: float, top_z: float, width: float) -> FloatArray:
        center = (rear_x + front_x) / 2, 0, (bottom_z + top_z) / 2
        return make_primitive(BOX, center, ((front_x - rear_x) / 2, width, (top_z - bottom_z) / 2), material)

    cowl_x = half_length - (uniform(0.6, 1) if is_van else uniform(0.45, 0.62) * half_length)
    deck_x = -half_length + (uniform(0.5, 0.8) if is_sedan else 0.12)
    roof_front_x = cowl_x - uniform(0.55, 0.85)
    roof_rear_x = deck_x + (uniform(0.5, 0.8) if is_sedan else 0.05 if is_van else uniform(0.15, 0.55))
    nose_z = beltline_z - uniform(0.15, 0.28)
    nose_length, tail_length = uniform(0.35, 0.6), uniform(0.15, 0.4)
    yield make_slab(tail_length - half_length, half_length - nose_length, floor_z, nose_z, half_width)
    yield make_slab(tail_length - half_length, cowl_x, nose_z, beltline_z, half_width - 0.03)
    for x, length, top_z in (
        (half_length - nose_length, nose_length, nose_z),
        (tail_length - half_length, tail_length, beltline_z),
    ):
        center = x, 0, (floor_z + 0.08 + top_z) / 2
        yield make_primitive(CYLINDER, center, (length, half_width, (top_z - floor_z - 0.08) / 2), material)
    hood_half_size = half_length - cowl_x + 0.3, half_width, beltline_z - nose_z + 0.1
    yield make_primitive(ELLIPSOID, (cowl_x - 0.3, 0, nose_z - 0.05), hood_half_size, material)

    roof_half_width = half_width * (0.88 if is_van else 0.72)
    roof_x, roof_half_length = (roof_front_x + roof_rear_x) / 2, (roof_front_x - roof_rear_x) / 2
    yield make_slab(roof_rear_x, roof_front_x, height - 0.12, height - 0.06, roof_half_width)
    yield make_primitive(
        ELLIPSOID, (roof_x, 0, height - 0.09), (roof_half_length * 1.15, roof_half_width * 1.1, 0.09), material
    )
    cabin_z, cabin_half_height = (beltline_z + height - 0.1) / 2, (height - 0.1 - beltline_z) / 2
    cabin_half_width = (half_width + roof_half_width) / 2 - 0.02
    yield make_primitive(BOX, (roof_x, 0, cabin_z), (roof_half_length, cabin_half_width, cabin_half_height), glass)
    for base_x, top_x in (cowl_x, roof_front_x), (deck_x, roof_rear_x):  # the windshield and the rear window
        half_size = np.hypot((base_x - top_x) / 2, cabin_half_height), cabin_half_width - 0.05, 0.02
        pitch_rad = np.arctan2(2 * cabin_half_height, base_x - top_x)
        yield make_primitive(BOX, ((base_x + top_x) / 2, 0, cabin_z), half_size, glass, pitch_rad)
    for side in (-1, 1):
        for base_x, top_x in (cowl_x, roof_front_x), (roof_x, roof_x), (deck_x + 0.1, roof_rear_x):  # pillars
            base = base_x, side * (half_width - 0.1), beltline_z
            yield make_cylinder(base, (top_x, side * (roof_half_width - 0.03), height - 0.1), 0.06, material)
        mirror_center = cowl_x - 0.3, side * (half_width + 0.08), beltline_z + 0.06
        yield make_primitive(ELLIPSOID, mirror_center, (0.06, 0.12, 0.08), material)
    seat_material = Material(ClassId.CAR, 0.1, 0.4)
    yield make_primitive(BOX, (roof_front_x - 0.5, 0, beltline_z + 0.1), (0.2, 0.6, 0.2), seat_material)
    if is_van and rng.random() < 0.65:  # no rear windows
        yield make_slab(deck_x - 0.05, roof_front_x - 0.6, beltline_z, height - 0.05, half_width - 0.05)
    axle_xs = uniform(0.7, 0.95) - half_length, half_length - 0.85
    yield from _make_wheels(axle_xs, half_width, uniform(0.3, 0.37), material)


def make_truck(rng: Generator) -> Iterator[FloatArray]:
    """Yield a bus (`variant` < 0.25), a trailer or caravan (< 0.37), a pickup (< 0.52) or a truck."""
    uniform = rng.uniform
    half_width = uniform(1, 1.27)
    floor_z = uniform(0.35, 0.5)
    variant = rng.random()
    wheel_radius = uniform(0.38, 0.52)
    if variant < 0.25:
        half_length, height = uniform(3.5, 6.2), uniform(2.8, 3.4)
        material = Material(ClassId.BUS, 0.01)
        window_material = Material(ClassId.BUS, 0.05, uniform(0.2, 0.7))
        yield make_primitive(BOX, (0, 0, (floor_z + 1.3) / 2), (half_length, half_width, (1.3 - floor_z) / 2), material)
        yield make_primitive(BOX, (0, 0, 1.9), (half_length - 0.05, half_width - 0.03, 0.6), window_material)
        half_size = half_length - 0.1, half_width - 0.04, (height - 2.5) / 2
        yield make_primitive(BOX, (0, 0, (2.5 + height) / 2), half_size, material)
    elif variant < 0.37:
        material = Material(ClassId.OTHER_VEHICLE, 0.01)
        half_length, half_height = uniform(1.2, 3), uniform(0.3, 1.05)
        yield make_primitive(BOX, (0, 0, floor_z + half_height), (half_length, 0.9 * half_width, half_height), material)
        yield make_cylinder((half_length, 0, floor_z), (half_length + 1.2, 0, floor_z), 0.07, material)
        yield from _make_wheels((-0.3, 0), 0.9 * half_width, 0.3, material)
        return
    elif variant < 0.52:
        material = Material(ClassId.TRUCK, 0.01)
        half_length, half_width, height, wheel_radius = uniform(2.6, 3.1), uniform(0.9, 1.02), uniform(1.75, 2.1), 0.4
        yield make_primitive(BOX, (-0.15, 0, 0.8), (half_length - 0.15, half_width, 0.42), material)
        yield make_primitive(CYLINDER, (half_length - 0.3, 0, 0.75), (0.3, half_width, 0.38), material)
        cab_half_size = 0.95, 0.88 * half_width, (height - 1.2) / 2
        yield make_primitive(BOX, (0.3, 0, (1.2 + height) / 2), cab_half_size, Material(ClassId.TRUCK, 0.05, 0.5))
        yield make_primitive(BOX, (0.25, 0, height), (0.85, 0.8 * half_width, 0.05), material)
    else:
        half_length = uniform(2.6, 5) if rng.random() < 0.75 else uniform(5, 8)
        cab_height = uniform(2, 3)
        bed_z = uniform(0.8, 1.2)
        height = bed_z + (uniform(0.4, 1) if rng.random() < 0.3 else uniform(1.7, 2.7))
        material = Material(ClassId.TRUCK, 0.01)
        window_material = material._replace(transmittance=0.3)
        chassis_material = material._replace(penetration_depth=0.15)
        yield make_primitive(BOX, (half_length - 0.9, 0, floor_z + 0.5), (0.9, half_width * 0.93, 0.5), material)
        half_size = 0.75, half_width * 0.88, (cab_height - 1.2) / 2
        yield make_primitive(BOX, (half_length - 1.05, 0, (1.2 + cab_height) / 2), half_size, window_material)
        half_size = half_length - 1, half_width, (height - bed_z) / 2
        yield make_primitive(BOX, (-1, 0, (bed_z + height) / 2), half_size, material)
        yield make_primitive(BOX, (half_length - 1.1, 0, cab_height), (0.7, half_width * 0.85, 0.1), material)
        half_size = half_length - 0.2, half_width * 0.7, (bed_z - floor_z) / 2
        yield make_primitive(BOX, (0, 0, (floor_z + bed_z) / 2), half_size, chassis_material)
    yield from _make_wheels((-0.55 * half_length, half_length - 1.3), half_width, wheel_radius, material)


def _make_wheels(
    axle_xs: tuple[float, float], half_width: float, radius: float, material: Material
) -> Iterator[FloatArray]:
    for x in axle_xs:
        for y in (-half_width, half_width):
            yield make_cylinder((x, y * 0.75, radius), (x, y * 1.01, radius), radius, material)
