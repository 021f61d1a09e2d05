"""Scenes of axis-aligned boxes on the ground z = 0, and scans of them with any scan pattern and mounting."""

import numpy as np

# Columns: where the sensor's x, y and z axes point in the scene.
UPRIGHT = np.eye(3)
INVERTED = np.diag([1.0, -1, -1])
ROLLED = np.array([[1.0, 0, 0], [0, 0, -1], [0, 1, 0]])
PITCHED = np.array([[0.0, 0, 1], [0, 1, 0], [-1, 0, 0]])
OPTICAL = np.array([[0.0, 0, 1], [-1, 0, 0], [0, -1, 0]])


def make_rotation(roll=0, pitch=0, yaw=0):
    rotation = np.eye(3)
    for axis, degrees in enumerate((roll, pitch, yaw)):
        cos, sin = np.cos(np.radians(degrees)), np.sin(np.radians(degrees))
        rotation = np.roll([[1, 0, 0], [0, cos, -sin], [0, sin, cos]], (axis, axis), (0, 1)) @ rotation
    return rotation


def make_rays(pattern):
    """Return (N, 3) unit vectors in the sensor's frame, in firing order."""
    if pattern == "dome":  # random, like a Mid-360 without its point order
        rng = np.random.default_rng(0)
        elevations, azimuths = np.radians([rng.uniform(-7, 52, 20_000), rng.uniform(-180, 180, 20_000)])
    else:
        lowest, highest, beam_count, half_view, column_count = {
            "16 beams": (-15, 15, 16, 180, 900),
            "32 beams": (-30, 10, 32, 180, 600),
            "wide": (-45, 45, 32, 180, 512),
            "forward": (-12, 12, 64, 35, 250),
            "camera": (-29, 29, 90, 43, 160),
        }[pattern]
        azimuths = np.linspace(-half_view, half_view, column_count, endpoint=False)
        elevations, azimuths = np.radians(np.meshgrid(np.linspace(lowest, highest, beam_count), azimuths)).reshape(
            2, -1
        )
    return np.column_stack([*(np.cos(elevations) * [np.cos(azimuths), np.sin(azimuths)]), np.sin(elevations)])


def make_boxes(scene, seed=0):
    """Return (B, 6) boxes: xmin, ymin, zmin, xmax, ymax, zmax."""
    rng = np.random.default_rng(seed)
    boxes = [(-300, -300, -1, 300, 300, 0)]

    def add_objects(xs, ys, length, width, height, bottom=0):
        positions = [(x + rng.uniform(-0.5, 0.5), y) for x in xs for y in ys if rng.random() < 0.6]
        boxes.extend((x, y - width / 2, bottom, x + length, y + width / 2, height) for x, y in positions)

    def add_enclosure(length, width, height):
        x, y = length * rng.uniform(0.3, 0.7), width * rng.uniform(0.4, 0.6)
        boxes.append((-300, -300, height, 300, 300, height + 1))
        boxes.extend((wall, -300, 0, wall + 0.1, 300, height) for wall in (x, x - length))
        boxes.extend((-300, wall, 0, 300, wall + 0.1, height) for wall in (y, y - width))

    if scene == "street":
        add_objects(range(-60, 60, 7), (-4, 4), 4.2, 1.8, 1.5)
        add_objects(range(-60, 60, 9), (-7, 7), 0.3, 0.3, 6)
        add_objects(range(-90, 90, 15), (-15, 16), 13, 10, 12)
    elif scene == "wall":
        boxes.append((-100, 2, 0, 100, 3, 30))
        add_objects(range(-40, 40, 7), (-5,), 4.2, 1.8, 1.5)
    elif scene == "facade":
        boxes.append((7, -100, 0, 8, 100, 30))
    elif scene == "alley":
        boxes += [(-100, 2.5, 0, 100, 3, 20), (-100, -3, 0, 100, -2, 20)]
    elif scene == "tunnel":
        add_enclosure(400, 8, 5)
        add_objects(range(-60, 60, 25), (2.2,), 4.2, 1.8, 1.5)
    elif scene == "garage":
        add_enclosure(60, 36, 2.6)
        add_objects(range(-30, 30, 3), (-12, -5.5, 5.5, 12), 1.8, 4.2, 1.5)
        add_objects(range(-28, 30, 8), (-8.5, 8.5), 0.5, 0.5, 2.6)
    elif scene == "room":
        add_enclosure(9, 6, 2.7)
        add_objects((-3, 2), (-1.8, 1.8), 1.2, 0.7, 0.75)
    elif scene == "embankment":  # the road is 8 m wide, and 2 m above the fields
        boxes = [(-300, -300, -3, 300, 300, -2), (-300, -3, -2, 300, 5, 0)]
    else:
        assert scene == "plain"
    return np.array(boxes, float)


def scan_boxes(scene, pattern, height, mounting=UPRIGHT, seed=0):
    """Return the (N, 3) float32 returns within 100 m, in the frame of a sensor at (0, 0, `height`)."""
    rays = make_rays(pattern)
    inverse_directions = 1 / (mounting @ rays.T + 1e-12)
    ranges = np.full(len(rays), np.inf)
    for box in make_boxes(scene, seed):
        distances = (box.reshape(2, 3) - (0, 0, height))[:, :, None] * inverse_directions
        near, far = distances.min(axis=0).max(axis=0), distances.max(axis=0).min(axis=0)
        np.minimum(ranges, near, out=ranges, where=(near > 0) & (near <= far))
    ranges += np.random.default_rng(seed).normal(0, 0.01, len(rays))
    is_hit = ranges < 100
    return (rays[is_hit] * ranges[is_hit, None]).astype(np.float32)
