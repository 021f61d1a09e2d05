"""Figure 2 of the study: a SemanticKITTI scan with all, half and a quarter of its beams, and an A2D2 scan."""

from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from lidar_seg_ros.common.arrays import FloatArray, UInt8Array
from lidar_seg_ros.common.errors import InputError
from lidar_seg_ros.datasets import open_dataset
from lidar_seg_ros.evaluation.camera import Camera
from lidar_seg_ros.evaluation.rendering import PERSPECTIVE_SIZE, LeveledPoints, level_scan
from lidar_seg_ros.io.atomic_write import write_atomically
from lidar_seg_ros.io.point_cloud import get_positions
from lidar_seg_ros.model.class_set import IGNORE_INDEX, ClassSet
from lidar_seg_ros.preprocessing.beam_matching import match_beams
from lidar_seg_ros.sensor.beams import find_beams
from lidar_seg_ros.sensor.layouts import BeamLayout

_PANEL_GAP_PX = 4


def draw_figure_2(semantickitti_root: Path, a2d2_root: Path, output_path: Path) -> None:
    points, scan, colours = _load_first_scan(semantickitti_root)
    if not (beams := find_beams(points)):
        raise InputError(f"the first validation scan of {semantickitti_root} has no beams to subsample")
    camera = Camera.look_at_origin(PERSPECTIVE_SIZE, scan.view_radius / 2)
    panels = {f"SemanticKITTI: {len(points):,} points": camera.render_points(scan.points, colours)}
    for stride in (2, 4):
        kept_indices = match_beams(points, beams, BeamLayout("rows", beams.elevations[::stride])).kept
        caption = f"Rows kept at {1 / stride}: {len(kept_indices):,} points"
        panels[caption] = camera.render_points(scan.points[kept_indices], colours[kept_indices])
    points, scan, colours = _load_first_scan(a2d2_root)
    panels[f"A2D2: {len(points):,} points"] = Camera.fit_perspective(PERSPECTIVE_SIZE, scan.points).render_points(
        scan.points, colours
    )

    width, height = next(iter(panels.values())).size
    figure = Image.new("RGB", (2 * width + _PANEL_GAP_PX, 2 * height + _PANEL_GAP_PX), "white")
    for index, (caption, panel) in enumerate(panels.items()):
        ImageDraw.Draw(panel).text((20, 16), caption, "white", ImageFont.load_default(26))
        figure.paste(panel, (index % 2 * (width + _PANEL_GAP_PX), index // 2 * (height + _PANEL_GAP_PX)))
    with write_atomically(output_path) as temporary_path:
        figure.save(temporary_path)


def _load_first_scan(root: Path) -> tuple[FloatArray, LeveledPoints, UInt8Array]:
    """Return the (V, 3) valid returns in the sensor's frame, the leveled scan and its (V, 3) ground-truth colours."""
    dataset = open_dataset(root, "val")
    cloud, raw_ids, _ = dataset[0]
    points = get_positions(cloud)
    if (scan := level_scan(points)) is None:
        raise InputError(f"the first validation scan of {root} has no returns to draw")
    class_set = ClassSet("xmuda10")
    palette = np.array([point_class.colour for point_class in class_set.get_model_classes()], np.uint8)
    class_indices = class_set.get_lookup_table(dataset.label_space)[raw_ids[scan.valid_indices]]
    return points[scan.valid_indices], scan, palette[class_indices.clip(IGNORE_INDEX) + 1]
