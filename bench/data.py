"""The data set commands at up to SemanticKITTI's full scan count, on symbolic links to a sample's scans.

usage: python -m bench.data SEMANTICKITTI_ROOT
"""

import argparse
import shutil
from collections import defaultdict
from itertools import cycle
from pathlib import Path
from tempfile import TemporaryDirectory

import yaml

from bench.command import measure_command
from bench.timing import describe_machine, print_table
from lidar_seg_ros.datasets import open_dataset

BASELINE_SCAN_COUNT = 10
FULL_SCAN_COUNT = 19_130
RECIPE_PATH = Path(__file__).parents[1] / "train/cross-sensor.yaml"


def link_dataset(frames, root, scan_count, sequence):
    """Create a data set under `root` whose one sequence links to `frames` cyclically."""
    sequence_directory = root / "sequences" / sequence
    for name in ("velodyne", "labels"):
        (sequence_directory / name).mkdir(parents=True)
    for index, paths in zip(range(scan_count), cycle(frames)):
        (sequence_directory / f"velodyne/{index:06}.bin").symlink_to(paths.scan)
        (sequence_directory / f"labels/{index:06}.label").symlink_to(paths.labels)
    (sequence_directory / "calib.txt").write_text("Tr: 1 0 0 0 0 1 0 0 0 0 1 0\n")
    (sequence_directory / "poses.txt").write_text("".join(f"1 0 0 {x} 0 1 0 0 0 0 1 0\n" for x in range(scan_count)))
    return root


def time_commands(frames, scan_count, directory):
    """The duration per scan is from the difference between two data set sizes, which excludes the startup."""
    usages = defaultdict(dict)
    output = directory / "output"
    for size in (BASELINE_SCAN_COUNT, BASELINE_SCAN_COUNT, scan_count):  # the first pass warms the caches
        dataset = link_dataset(frames, output / "dataset", size, "08")
        bag = output / "bag.mcap"
        for name, arguments in {
            "evaluate, data set": ("evaluate", dataset),
            "convert to a bag": ("convert", dataset, "-o", bag),
            "evaluate, bag": ("evaluate", bag),
            "convert to a data set": ("convert", bag, "-o", output / "converted"),
            "subsample, data set": ("subsample", dataset, "-o", output / "subsampled", "--sensor", "HDL-32E"),
            "subsample, bag": ("subsample", bag, "-o", output / "subsampled.mcap", "--sensor", "HDL-32E"),
        }.items():
            usages[name][size] = measure_command(*arguments)
        shutil.rmtree(output)
    rows = []
    for name, by_size in usages.items():
        baseline, usage = by_size.values()
        per_scan_ms = 1000 * (usage.duration_s - baseline.duration_s) / (scan_count - BASELINE_SCAN_COUNT)
        rows.append([name, baseline.duration_s, per_scan_ms, baseline.peak_memory_mb, usage.peak_memory_mb])
    baseline_name = f"{BASELINE_SCAN_COUNT} scans"
    print_table(rows, ["", f"s, {baseline_name}", "ms per scan", f"MB, {baseline_name}", f"MB, {scan_count} scans"])


def time_training(frames, scan_count, step_count, directory):
    recipe = yaml.safe_load(RECIPE_PATH.read_text())
    recipe_path = directory / "recipe.yaml"
    rows = []
    for size in sorted({scan_count, FULL_SCAN_COUNT}):
        dataset = link_dataset(frames, directory / str(size), size, "00")
        recipe_path.write_text(yaml.safe_dump(recipe | {"datasets": [str(dataset)], "steps": step_count}))
        rows.append(
            [f"{size:,} scans", *measure_command("train", recipe_path, "-o", directory / f"{size}.safetensors")]
        )
    print_table(rows, ["train", f"s, startup and {step_count} steps", "MB"])


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("root", type=Path)
    parser.add_argument("--length", type=int, default=410, help="scan count for the commands")
    parser.add_argument("--steps", type=int, default=50, help="training step count")
    arguments = parser.parse_args()
    if arguments.length <= BASELINE_SCAN_COUNT:
        parser.error(f"--length must be greater than {BASELINE_SCAN_COUNT}, got {arguments.length}")
    frames = open_dataset(arguments.root.resolve(), "all").frames
    print(describe_machine())
    with TemporaryDirectory() as directory:
        time_commands(frames, arguments.length, Path(directory))
        time_training(frames, arguments.length, arguments.steps, Path(directory))


if __name__ == "__main__":
    main()
