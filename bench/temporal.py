"""Accuracy, flicker, odometry error and CPU time of SequenceSegmenter, on the sample data under DIR.

Each sequence is scored from its fifth scan on. The model was trained on every SemanticKITTI sequence except 08.
"""

import argparse
import time
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from bench.timing import print_table
from lidar_seg_ros import Segmenter, SequenceSegmenter
from lidar_seg_ros.datasets import open_dataset
from lidar_seg_ros.evaluation.metrics import SegmentationMetrics
from lidar_seg_ros.io.point_cloud import get_positions
from lidar_seg_ros.io.scan_files import read_scan
from lidar_seg_ros.model.class_set import ClassSet
from lidar_seg_ros.preprocessing.filtered_scan import FilteredScan
from lidar_seg_ros.sensor.layouts import load_layout
from lidar_seg_ros.simulation.street import Street, make_car, make_person
from lidar_seg_ros.temporal.flicker import FlickerMetric
from lidar_seg_ros.temporal.motion import compute_rotation_vector
from lidar_seg_ros.temporal.poses import invert_pose, parse_pose

SCAN_COUNT = 10
FIRST_SCORED_INDEX = 4
MODES = ("one scan", "given poses", "odometry")
KITTI_VARIANTS = ("64 beams", "as a VLP-16", "every fourth beam")
TRAINING_SEQUENCES = ("01", "03", "07")
SIMULATED_SENSORS = ("Hesai Pandar64", "HDL-32E", "VLP-16")


class Scan(NamedTuple):
    points: np.ndarray
    class_ids: np.ndarray | None
    pose: np.ndarray


def subsample_scan(scan, variant):
    if variant == KITTI_VARIANTS[0]:
        return scan
    filtered = FilteredScan(scan.points, None, 1.0)
    if variant == KITTI_VARIANTS[1]:
        indices = filtered.valid_indices[filtered.match_layout(load_layout("VLP-16")).kept]
    else:
        indices = filtered.valid_indices[filtered.find_beams().point_to_beam % 4 == 0]
    return Scan(scan.points[indices], None if scan.class_ids is None else scan.class_ids[indices], scan.pose)


def read_kitti_sequences(root, names):
    dataset = open_dataset(root, "all")
    sequences = []
    for name in names:
        indices = [index for index, paths in enumerate(dataset.frames) if paths.sequence == name]
        scans = [(dataset[index], dataset.get_pose(index)) for index in indices[:SCAN_COUNT]]
        sequences.append([Scan(get_positions(scan.cloud), scan.class_ids, pose) for scan, pose in scans])
    return sequences


def read_drive(root):
    poses = [parse_pose(np.vstack([row.reshape(3, 4), [0, 0, 0, 1]])) for row in np.loadtxt(root / "poses.txt")]
    paths = sorted((root / "velodyne").glob("*.bin"))
    return [Scan(get_positions(read_scan(path)), None, pose) for path, pose in zip(paths, poses, strict=True)]


def simulate_drive(sensor, seed):
    """Drive at 8 m/s and turn at 11 degrees per second, with oncoming traffic and a person who crosses the road."""
    street = Street(seed)
    layout = replace(load_layout(sensor), columns=1024)
    scans = []
    for i in range(SCAN_COUNT):
        road_users = [*make_car(20 - i, 1.6), *make_person(14, -2.5 + 0.15 * i)]
        cloud = street.scan(layout, 0.8 * i, heading=0.02 * i, road_users=road_users)
        scans.append(Scan(get_positions(cloud), cloud["truth"].ravel(), street.get_pose(0.8 * i, heading=0.02 * i)))
    return scans


def run_mode(segmenter, sequences, mode):
    """Return the mIoU, the flicker, the reset count, the CPU ms per scan and each sequence's poses."""
    metrics = SegmentationMetrics(ClassSet("common6"), segmenter.class_names, "semantickitti")
    flicker = FlickerMetric()
    sequence = SequenceSegmenter(segmenter, temporal=mode != "one scan")
    durations_ms = []
    trajectories = []
    for scans in sequences:
        sequence.reset()
        flicker.start_sequence()
        trajectories.append([])
        for index, scan in enumerate(scans):
            start = time.process_time()
            result = sequence.segment(scan.points, pose=scan.pose if mode == "given poses" else None)
            duration_ms = 1000 * (time.process_time() - start)
            trajectories[-1].append(sequence.get_pose())
            if index >= FIRST_SCORED_INDEX - 1:
                flicker.add_scan(scan.points, result.labels, scan.pose)
            if index >= FIRST_SCORED_INDEX:
                durations_ms.append(duration_ms)
                if scan.class_ids is not None:
                    metrics.add_scan(result.labels, scan.class_ids, scan.points)
    miou = metrics.miou if metrics.scan_count else None
    return miou, flicker.percent, sequence.reset_count, np.median(durations_ms), trajectories


def compute_pose_errors(sequences, trajectories):
    """Return the mean error between each sequence's first and last pose: in % of the distance, and in degrees."""
    errors = []
    for scans, poses in zip(sequences, trajectories, strict=True):
        expected = invert_pose(scans[0].pose) @ scans[-1].pose
        error = invert_pose(expected) @ invert_pose(poses[0]) @ poses[-1]
        angle_deg = np.degrees(np.linalg.norm(compute_rotation_vector(error)))
        errors.append([np.linalg.norm(error[:3, 3]), np.linalg.norm(expected[:3, 3]), angle_deg])
    translation_error_m, distance_m, angle_deg = np.mean(errors, axis=0)
    return 100 * translation_error_m / distance_m, angle_deg


def iter_inputs(root, name):
    """Yield (description, sequences) for one of the choices of --inputs."""
    if name == "simulated":
        for sensor in SIMULATED_SENSORS:
            yield f"simulated, {sensor}", [simulate_drive(sensor, seed) for seed in (1, 2)]
        return
    if name == "drive":
        sequences = [read_drive(root / "drive")]
    else:
        sequences = read_kitti_sequences(root / "semantickitti", ("08",) if name == "08" else TRAINING_SEQUENCES)
    for variant in KITTI_VARIANTS if name == "08" else KITTI_VARIANTS[:2]:
        yield f"{name}, {variant}", [[subsample_scan(scan, variant) for scan in scans] for scans in sequences]


def main():
    input_names = ["08", "training", "simulated", "drive"]
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path, metavar="DIR")
    parser.add_argument("--model")
    parser.add_argument("--inputs", nargs="+", default=input_names, choices=input_names)
    arguments = parser.parse_args()
    segmenter = Segmenter(arguments.model)
    SequenceSegmenter(segmenter).warm_up()
    accuracy_rows = []
    odometry_rows = []
    for name in arguments.inputs:
        for description, sequences in iter_inputs(arguments.data, name):
            mious, flickers, reset_counts, durations_ms, trajectories = zip(
                *(run_mode(segmenter, sequences, mode) for mode in MODES), strict=True
            )
            accuracy_rows.append([description, *mious, *flickers])
            errors = compute_pose_errors(sequences, trajectories[-1])
            odometry_rows.append([description, *errors, *reset_counts[1:], *durations_ms])
    print_table(accuracy_rows, ["", *(f"{metric}\n{mode}" for metric in ("mIoU", "flicker, %") for mode in MODES)])
    reset_headers = [f"resets\n{mode}" for mode in MODES[1:]]
    print_table(odometry_rows, ["", "drift, %", "drift, deg", *reset_headers, *(f"CPU ms\n{mode}" for mode in MODES)])


if __name__ == "__main__":
    main()
