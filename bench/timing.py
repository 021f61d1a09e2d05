"""Timing and result tables for all benchmarks."""

import platform
import time
from collections import defaultdict
from functools import partial
from pathlib import Path

import numpy as np
import torch
from tabulate import tabulate

from lidar_seg_ros.common.config import read_yaml
from lidar_seg_ros.common.jit import get_thread_count
from lidar_seg_ros.common.timing import StageTimer
from lidar_seg_ros.model.serialization import Model, save_model
from lidar_seg_ros.sparse.numba_backend.cpu_features import HAS_BF16, INT8_INTRINSIC
from lidar_seg_ros.sparse.voxels import voxelize
from lidar_seg_ros.training.recipe import Recipe

ROUND_COUNT = 5


def describe_machine():
    instruction_set = f"int8 by {INT8_INTRINSIC or 'float32'}" + (", bf16" if HAS_BF16 else "")
    return f"{platform.machine()}, {instruction_set}, {get_thread_count()} threads, torch {torch.__version__}"


def print_table(rows, headers, **options):
    print(tabulate(rows, headers, **{"floatfmt": ".1f"} | options), end="\n\n", flush=True)


def format_percentiles(durations_ms):
    """Return "median / p99"."""
    return f"{np.median(durations_ms):.2f} / {np.percentile(durations_ms, 99):.2f}"


def time_jobs(jobs, seconds=2.0):
    """Call each function of the dict `jobs` for `seconds`, or once if that is 0. Return their durations in ms."""
    return {name: [duration_ms for duration_ms, _ in runs] for name, runs in run_jobs(jobs, seconds).items()}


def run_jobs(jobs, seconds, keep_results=False):
    """Return each job's list of (duration in ms, result or None). Jobs are interleaved, so drift affects all alike."""
    runs = {name: [] for name in jobs}
    for _ in range(ROUND_COUNT if seconds else 1):
        for name, job in jobs.items():
            if seconds:
                job()  # warms the caches
            deadline = time.perf_counter() + seconds / ROUND_COUNT
            while True:
                start = time.perf_counter()
                result = job()
                stop = time.perf_counter()
                runs[name].append((1000 * (stop - start), result if keep_results else None))
                if stop >= deadline:
                    break
    return runs


def compare_segmenters(segmenters, points, ring, seconds=2.0):
    """Print the stage durations of the dict `segmenters`, relative to the first. Return its median total in ms."""

    def get_stage_durations(segmenter):
        return segmenter.segment(points, ring).stage_durations_ms

    labels = [segmenter.segment(points, ring).labels for segmenter in segmenters.values()]
    preprocessor = next(iter(segmenters.values())).preprocessor
    network_points = preprocessor.process_scan(points, ring, StageTimer()).network_points
    voxel_count = len(voxelize(network_points, preprocessor.config.voxel_size).keys)
    print(f"{len(points):,} points, {len(network_points):,} kept, {voxel_count:,} voxels")

    jobs = {name: partial(get_stage_durations, segmenter) for name, segmenter in segmenters.items()}
    durations_ms = defaultdict(lambda: defaultdict(list))  # [stage][segmenter name]
    for name, runs in run_jobs(jobs, seconds, keep_results=True).items():
        for total_ms, stage_durations_ms in runs:
            for stage, duration_ms in ({"points to labels": total_ms} | stage_durations_ms).items():
                durations_ms[stage][name].append(duration_ms)

    rows = [
        [stage, *(format_percentiles(by_name[name]) if name in by_name else "" for name in segmenters)]
        for stage, by_name in durations_ms.items()
    ]
    if len(segmenters) > 1:
        for stage in ("points to labels", "network"):
            if len(durations_ms[stage]) == len(segmenters):  # a pipeline may have other stages
                medians = [np.median(durations_ms[stage][name]) for name in segmenters]
                rows.append([f"{stage}, ratio", *(f"{median / medians[0]:.1f}x" for median in medians)])
        rows.append(["label agreement", *(f"{np.mean(other == labels[0]):.2%}" for other in labels)])
    print_table(rows, ["ms, median / p99", *segmenters])
    return np.median(durations_ms["points to labels"][next(iter(segmenters))])


def write_random_model(recipe_path, directory):
    """Save the recipe's network with random weights, which run as fast as trained ones. Return the file's path."""
    torch.manual_seed(0)
    config = read_yaml(Path(recipe_path), Recipe).build_model_config()
    path = Path(directory) / "model.safetensors"
    save_model(Model(config, config.build_network(), {}), path)
    return path
