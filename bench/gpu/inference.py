"""Inference times on a GPU: against spconv, by kernel, and by tile configuration."""

from collections import defaultdict
from contextlib import suppress
from functools import partial
from typing import NamedTuple

import numpy as np
import torch

from bench.timing import compare_segmenters, print_table, time_jobs
from lidar_seg_ros import InputError, Segmenter
from lidar_seg_ros.model.serialization import load_model
from lidar_seg_ros.preprocessing.features import FEATURE_COUNT, compute_shape_features
from lidar_seg_ros.sparse.factory import create_backend

# (rows, max_columns, warp_count)
TILE_CONFIGS = [(16, 16, 1), (16, 64, 2), (32, 32, 2), (64, 32, 4), (64, 128, 4), (128, 128, 8)]
# name: (sorts_rows, split_count)
SCHEDULES = {"skip": (False, 1), "sort+skip": (True, 1), "split-K": (False, 4)}
VARIANTS = ["shipped", *(",".join(map(str, tile)) for tile in TILE_CONFIGS), *SCHEDULES]


class _Layer(NamedTuple):
    level: int
    voxel_count: int
    neighbor_count: float  # the mean of a voxel, of 27
    variants: dict  # name: function that runs the convolution


def create_gpu_backends():
    backends = {"triton": create_backend("triton")}
    with suppress(InputError):
        backends["spconv"] = create_backend("spconv", "cuda")
    return backends


def compile_kernels(model, backend_name):
    Segmenter(model, backend_name).warm_up()


def compile_variant(model, name):
    for layer in _list_layers(model, np.arange(2)):
        layer.variants[name]()


def time_segmenters(models, scans, seconds):
    backends = create_gpu_backends()
    if len(backends) == 1:
        print("spconv is not installed for CUDA, so there is no peer.")
    for model in models:
        segmenters = {name: Segmenter(model, backend) for name, backend in backends.items()}
        for points, ring in scans:
            print(model.name)
            compare_segmenters(segmenters, points, ring, seconds)


def profile_kernels(models, scan):
    repeat_count = 10
    for model in models:
        segmenter = Segmenter(model, "triton")
        segmenter.segment(*scan)
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
            for _ in range(repeat_count):
                segmenter.segment(*scan)
        print_profile(model.name, profile, repeat_count)


def print_profile(title, profile, repeat_count):
    events = sorted(profile.key_averages(), key=lambda event: -event.self_device_time_total)
    rows = [[e.key[:70], e.count / repeat_count, e.self_device_time_total / repeat_count] for e in events]
    print_table([*rows[:8], ["total", None, sum(row[2] for row in rows)]], [title, "launches", "microseconds"])


def time_variants(models, scan):
    """Print each level's total convolution time for each variant of the kernel."""
    for model in models:
        segmenter = Segmenter(model, "triton")
        points = segmenter.preprocessor.process_scan(*scan).network_points
        keys = compute_shape_features(points, segmenter.preprocessor.config.voxel_size)[0].keys
        durations_us = defaultdict(lambda: np.zeros(len(VARIANTS)))
        for layer in _list_layers(model, keys):
            durations_us[layer[:3]] += [_time_on_device(layer.variants[name]) for name in VARIANTS]
        rows = [[*description, *durations] for description, durations in sorted(durations_us.items())]
        print(f"{model.name}: microseconds of convolution, without the time to sort; tiles are rows,columns,warps")
        print_table([*rows, [None] * 3 + list(sum(durations_us.values()))], ["level", "voxels", "neighbors", *VARIANTS])


def _list_layers(model_path, keys):
    # Triton may be imported only after --interpret has set the environment.
    from bench.gpu.variants import convolve_scheduled, schedule_rows
    from lidar_seg_ros.sparse.triton_backend import kernels

    backend = create_backend("triton")
    network = load_model(model_path).network
    tables = backend.build_grid(keys, network.levels)
    layers = []

    def record_layer(layer, inputs, residual):
        weights, bias = layer.fold_batch_norm()
        weights = tuple(map(backend.prepare_features, weights))
        convolve = partial(
            kernels.convolve, tables, layer.spec, inputs, weights, bias.to(backend.device), residual, True
        )
        tiles = [None, *(kernels.TileConfig(*tile) for tile in TILE_CONFIGS)]
        variants = {name: partial(convolve, tile=tile) for name, tile in zip(VARIANTS, tiles, strict=False)}
        level = layer.spec.target_level
        row_count = tables.row_counts[level]
        for name, (sorts_rows, split_count) in SCHEDULES.items():
            schedule = schedule_rows(tables.get_table(layer.spec)[0], row_count, sorts_rows)
            variants[name] = partial(
                convolve_scheduled, schedule, torch.cat(inputs, 1), torch.cat(weights, 1), split_count
            )
        neighbor_count = (tables.source_rows[level, :27, :row_count] >= 0).sum().item() / row_count
        layers.append(_Layer(level, row_count, neighbor_count, variants))
        return backend.prepare_features(torch.rand(row_count, len(bias)))

    with torch.no_grad():
        network.apply_layers(record_layer, backend.prepare_features(torch.rand(len(keys), FEATURE_COUNT)))
    return layers


def _time_on_device(function):
    """Return the microseconds of one call within a CUDA graph, which excludes the launch overhead."""
    repeat_count = 10
    function()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for _ in range(repeat_count):
            function()

    def replay_graph():
        graph.replay()
        torch.cuda.synchronize()

    return 1000 * np.median(time_jobs({"": replay_graph}, 0.005)[""]) / repeat_count
