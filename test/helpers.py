"""Test data generators and assertions for all test modules."""

import json
from dataclasses import replace
from functools import cache
from pathlib import Path

import numpy as np
import torch
import yaml
from PIL import Image

from lidar_seg_ros.io.bag_reader import BagReader
from lidar_seg_ros.io.bag_writer import create_bag
from lidar_seg_ros.io.point_cloud import decode_cloud, get_positions, get_rings
from lidar_seg_ros.io.ros_types import make_ros2_header
from lidar_seg_ros.sensor.layouts import load_layout
from lidar_seg_ros.simulation.street import Street


@cache
def simulate_scan(sensor, columns=900, seed=0):
    cloud = Street(seed).scan(replace(load_layout(sensor), columns=columns))
    cloud.flags.writeable = False
    return cloud


def get_valid_returns(cloud):
    """Return the positions, rings and ground-truth class ids of the rays that hit a surface."""
    hit_mask = cloud["truth"].reshape(-1) > 0
    return get_positions(cloud)[hit_mask], get_rings(cloud)[hit_mask], cloud["truth"].reshape(-1)[hit_mask]


def tilt_points(points, degrees):
    cos, sin = np.cos(np.radians(degrees)), np.sin(np.radians(degrees))
    return (points @ np.array([[cos, 0, -sin], [0, 1, 0], [sin, 0, cos]])).astype(np.float32)


def assert_close(actual, expected, dtype, **float32_tolerances):
    """Use `float32_tolerances` for float32 on the CPU, and otherwise the rounding error of `dtype` or TF32."""
    if dtype == torch.float32 and not actual.is_cuda:
        torch.testing.assert_close(actual, expected, **float32_tolerances)
        return
    tolerance = 3e-2 if dtype == torch.bfloat16 else 4e-3
    torch.testing.assert_close(actual.cpu().float(), expected, rtol=0, atol=tolerance * expected.abs().max().item())


def write_bag(path, clouds, topics=("/points",), storage="mcap"):
    with create_bag(path, storage=storage) as bag:
        for index, cloud in enumerate(clouds):
            time_ns = 10**9 + index * 10**8
            for topic in topics:
                bag.write_cloud(topic, time_ns, make_ros2_header(time_ns, "lidar"), cloud)
    return path


def read_clouds(path, topic):
    with BagReader(path) as reader:
        return [decode_cloud(reader.deserialize_message(data)) for _, _, data in reader.iter_messages(topic)]


def write_kitti_scan(path, points):
    path.parent.mkdir(parents=True, exist_ok=True)
    np.pad(points, ((0, 0), (0, 1))).astype("<f4").tofile(path)
    return path


@cache
def simulate_drive(seed, frames, sensor):
    """Return the valid returns of `frames` scans, 1 m apart along x."""
    street = Street(seed)
    layout = replace(load_layout(sensor), columns=450)
    return [get_valid_returns(street.scan(layout, x)) for x in range(frames)]


def write_semantickitti(root, frames=1, sensor="HDL-32E"):
    for seed, sequence in enumerate(("00", "08")):
        sequence_directory = root / "sequences" / sequence
        (sequence_directory / "labels").mkdir(parents=True)
        for x, (points, _, truth) in enumerate(simulate_drive(seed, frames, sensor)):
            write_kitti_scan(sequence_directory / f"velodyne/{x:06}.bin", points)
            # One instance id per 10 m along x.
            instances = (np.floor((points[:, 0] + x) / 10) + 20).astype("<u4")
            (truth | instances << 16).tofile(sequence_directory / f"labels/{x:06}.label")
        # Poses are in the camera frame, whose z axis is the LiDAR's x axis.
        (sequence_directory / "calib.txt").write_text("Tr: 0 -1 0 0 0 0 -1 0 1 0 0 -0.3\n")
        (sequence_directory / "poses.txt").write_text("".join(f"1 0 0 0 0 1 0 0 0 0 1 {x}\n" for x in range(frames)))
    return root


A2D2_COLOURS = {"#ff0000": "Car 1", "#ff00ff": "RD normal street", "#93fdc2": "Nature object", "#f1e6ff": "Buildings"}
A2D2_CAMERA = {
    "CamMatrix": [[200, 0, 160], [0, 200, 100], [0, 0, 1]],
    "CamMatrixOriginal": [[200, 0, 160], [0, 200, 100], [0, 0, 1]],
    "Distortion": [[0, 0, 0, 0, 0]],
    "Lens": "Telecam",
    "Resolution": [320, 200],
}


def write_a2d2(root):
    """Write two A2D2 scenes. Each label image is rendered from the points, back to front."""
    (root / "camera_lidar_semantic").mkdir(parents=True)
    (root / "cams_lidars.json").write_text(json.dumps({"cameras": {"front_center": A2D2_CAMERA}}, indent="\t"))
    (root / "camera_lidar_semantic/class_list.json").write_text(json.dumps(A2D2_COLOURS))
    palette = np.full((100, 3), (0x93, 0xFD, 0xC2), np.uint8)
    palette[[10, 40, 50]] = (255, 0, 0), (255, 0, 255), (0xF1, 0xE6, 0xFF)
    for seed, scene in enumerate(("20181016_125231", "20180807_145028")):
        points, _, truth = get_valid_returns(simulate_scan("HDL-32E", 900, seed))
        visible = np.flatnonzero(np.hypot(points[:, 1] / 0.75, points[:, 2] / 0.45) < points[:, 0])
        visible = visible[np.argsort(-points[visible, 0])]
        columns, rows = (
            np.round([160, 100] - 200 * points[visible, 1:] / points[visible, :1].astype(float)).astype(int).T
        )
        image = np.full((200, 320, 3), palette[0])
        image[rows, columns] = palette[truth[visible]]
        scan_path, label_path = (
            root / f"camera_lidar_semantic/{scene}/{modality}/cam_front_center/1_{modality}_frontcenter_000000001"
            for modality in ("lidar", "label")
        )
        scan_path.parent.mkdir(parents=True)
        label_path.parent.mkdir(parents=True)
        np.savez(scan_path, points=points[visible].astype(float, order="F"), reflectance=np.full(len(visible), 51))
        Image.fromarray(image).save(label_path.with_suffix(".png"))
    return root


TINY_RECIPE = {
    "down_widths": [16, 16],
    "down_blocks": [1, 1],
    "up_widths": [16, 16],
    "up_blocks": [0, 0],
    "scans_per_step": 2,
}
RECIPE_DIRECTORY = Path(__file__).parents[1] / "train"


def write_recipe(path, like="default", **changes):
    content = yaml.safe_load((RECIPE_DIRECTORY / f"{like}.yaml").read_text())
    if like == "default":
        content["datasets"] = ["semantickitti", "nuscenes"]  # those that the tests can write
    path.write_text(yaml.safe_dump(content | changes))
    return path


def write_nuscenes(root):
    nuscenes_ids = np.zeros(100, np.uint8)
    nuscenes_ids[[10, 30, 40, 48, 50, 70, 71, 72, 80]] = [17, 2, 24, 26, 28, 30, 30, 27, 28]
    tables = {"scene": [], "sample": [], "lidarseg": [], "sample_data": [{"token": "camera", "filename": "a.jpg"}]}
    for directory_name in ("v1.0-mini", "samples", "lidarseg"):
        (root / directory_name).mkdir(parents=True)
    for seed, scene in enumerate(("scene-0061", "scene-0103")):
        points, ring, truth = get_valid_returns(simulate_scan("HDL-32E", 450, seed))
        np.column_stack([points, 0 * ring, ring]).astype("<f4").tofile(root / f"samples/{scene}.pcd.bin")
        nuscenes_ids[truth].tofile(root / f"lidarseg/{scene}.bin")
        tables["scene"].append({"token": f"c{seed}", "name": scene})
        tables["sample"].append({"token": f"s{seed}", "scene_token": f"c{seed}"})
        tables["sample_data"].append(
            {"token": f"d{seed}", "sample_token": f"s{seed}", "filename": f"samples/{scene}.pcd.bin"}
        )
        tables["lidarseg"].append({"sample_data_token": f"d{seed}", "filename": f"lidarseg/{scene}.bin"})
    for name, rows in tables.items():
        (root / f"v1.0-mini/{name}.json").write_text(json.dumps(rows))
    return root
