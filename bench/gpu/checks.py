"""Correctness of the triton back end against the CPU's float32 kernels, through the library and the commands."""

import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import torch
import yaml

from bench.gpu.inference import SCHEDULES
from lidar_seg_ros import Segmenter
from lidar_seg_ros.io.bag_writer import create_bag
from lidar_seg_ros.io.point_cloud import get_positions, get_rings
from lidar_seg_ros.io.ros_types import make_ros2_header
from lidar_seg_ros.io.scan_source import open_scan_source
from lidar_seg_ros.model.network import FusedNetwork
from lidar_seg_ros.model.serialization import load_model
from lidar_seg_ros.preprocessing.features import compute_shape_features
from lidar_seg_ros.sensor.layouts import load_layout
from lidar_seg_ros.simulation.street import Street
from lidar_seg_ros.sparse.backend import ConvSpec, ConvType
from lidar_seg_ros.sparse.factory import create_backend
from lidar_seg_ros.sparse.numba_backend.backend import NumbaBackend

TRAINING_STEPS = 300
failures = []


def record_check(name, error, limit):
    has_passed = error <= limit
    if not has_passed:
        failures.append(name)
    print(f"  {name:<66}{error:9.5f} <= {limit:<6g}{'ok' if has_passed else 'FAILED'}", flush=True)


def simulate_scan(sensor, columns):
    cloud = Street().scan(replace(load_layout(sensor), columns=columns))
    return get_positions(cloud), get_rings(cloud)


def simulate_varied_scans():
    """Sizes that go up and down through the graph capacities, exceed the largest, and reuse a buffer."""
    sizes = ("VLS-128", 1800), ("VLP-16", 900), ("OS1-128", 4001), ("HDL-32E", 1800), ("VLP-16", 300)
    return [simulate_scan(*size) for size in sizes]


def check_kernels(model, scans, layouts=("auto", "none")):
    backend = create_backend("triton")
    _check_gradients(backend, model, scans[0][0])
    _check_variants(backend, scans[0][0])
    for layout in layouts:
        _check_pipeline(backend, model, layout, scans)


def _check_gradients(backend, model_path, points):
    model = load_model(model_path)
    voxels, features = compute_shape_features(points[np.isfinite(points[:, 0])], model.config.preprocessing.voxel_size)
    results = []
    for tested_backend in (NumbaBackend(exact=True), backend):
        network = model.network.to(tested_backend.device).eval()
        grid = tested_backend.build_grid(voxels.keys, network.levels)
        logits = network(tested_backend, grid, torch.from_numpy(features).to(tested_backend.device))
        gradients = torch.autograd.grad(logits.square().mean(), list(network.parameters()))
        results.append([logits.detach().cpu(), torch.cat([gradient.flatten() for gradient in gradients]).cpu()])
    for name, expected, actual in zip(("forward", "backward"), *results, strict=True):
        record_check(f"{name}: relative error", ((actual - expected).norm() / expected.norm()).item(), 0.02)


def _check_variants(backend, points):
    from bench.gpu.variants import convolve_scheduled, schedule_rows  # only after --interpret has set the environment

    keys = compute_shape_features(points[np.isfinite(points[:, 0])], 1.0)[0].keys
    grid = backend.build_grid(keys, 1)
    spec = ConvSpec(ConvType.SUBMANIFOLD, 0)
    x, weight = (backend.prepare_features(torch.randn(shape)) for shape in ((len(keys), 24), (27, 24, 20)))
    expected = backend.conv_forward(grid, spec, (x,), (weight,)).float()
    for name, (sorts_rows, split_count) in SCHEDULES.items():
        schedule = schedule_rows(grid.get_table(spec)[0], len(keys), sorts_rows)
        actual = convolve_scheduled(schedule, x, weight, split_count)
        record_check(f"variant {name}: relative error", ((actual - expected).norm() / expected.norm()).item(), 0.002)


def _check_pipeline(backend, model, layout, scans):
    import triton  # only after --interpret has set the environment

    with_graphs, without_graphs = (Segmenter(model, backend, beam_layout=layout) for _ in range(2))
    network = FusedNetwork(without_graphs.model.network, backend)
    without_graphs.pipeline = type(with_graphs.pipeline)(network, with_graphs.preprocessor.config.voxel_size, ())
    reference = Segmenter(model, NumbaBackend(exact=True), beam_layout=layout)
    with_graphs.warm_up()
    compiled_kernels = []
    triton.knobs.runtime.jit_post_compile_hook = lambda **details: compiled_kernels.append(details["repr"])
    for points, ring in scans:
        actual = with_graphs.segment(points, ring)
        name = f"{layout}, {len(points):,} points"
        record_check(f"{name}: label mismatch", np.mean(actual.labels != reference.segment(points, ring).labels), 0.01)
        difference = abs(actual.confidence - without_graphs.segment(points, ring).confidence).max()
        record_check(f"{name}: confidence, graph against single launches", difference, 0)
    record_check(f"{layout}: kernels compiled after the warm-up", len(compiled_kernels), 0)


def check_commands(model, recipe, directory):
    """Run each command in a fresh process, on a simulated bag."""

    def run_command(*arguments):
        command = [sys.executable, "-m", "lidar_seg_ros.cli.main", *map(str, arguments)]
        result = subprocess.run(command, cwd=recipe.parents[1], capture_output=True, text=True)
        record_check(f"lidar-seg {arguments[0]}: exit status", result.returncode, 0)
        if result.returncode:
            print(result.stderr[-3000:])

    def read_miou(name):
        return json.loads((directory / f"{name}.json").read_text())["miou"]

    bag = directory / "street.mcap"
    with create_bag(bag) as writer:
        for index in range(8):
            cloud = Street().scan(load_layout("HDL-64E"), x=3.0 * index)
            writer.write_cloud("/points", index * 10**8, make_ros2_header(index * 10**8, "lidar"), cloud)
    run_command("convert", bag, "-o", directory / "street")
    changes = {"datasets": ["street"], "steps": TRAINING_STEPS, "scans_per_step": 4, "classes": "semantickitti19"}
    content = yaml.safe_load(recipe.read_text()) | changes
    (directory / "recipe.yaml").write_text(yaml.safe_dump(content))
    trained = directory / "trained.safetensors"
    on_triton = "--backend", "triton", "--model", model
    commands = [
        ("train", directory / "recipe.yaml", "--data", directory, "-o", trained, "--backend", "triton"),
        ("segment", bag, "-o", directory / "triton.mcap", *on_triton),
        ("segment", bag, "-o", directory / "numba.mcap", "--backend", "numba", "--model", model),
        ("view", bag, "-o", directory / "scan.png", *on_triton),
        ("adapt", bag, "-o", directory / "adapted.safetensors", "--steps", 20, *on_triton),
        ("evaluate", bag, "--json", directory / "triton.json", *on_triton),
        ("evaluate", bag, "--json", directory / "numba.json", "--backend", "numba", "--model", model),
    ]
    with ThreadPoolExecutor(len(commands)) as pool:
        list(pool.map(lambda arguments: run_command(*arguments), commands))
    actual, expected = (
        open_scan_source(directory / f"{name}.mcap", labeled=True).first_scan.cloud["label"]
        for name in ("triton", "numba")
    )
    record_check("segment: label mismatch", np.mean(actual != expected), 0.01)
    record_check("evaluate: mIoU difference", abs(read_miou("triton") - read_miou("numba")), 0.2)
    run_command("evaluate", bag, "--json", directory / "trained.json", "--backend", "triton", "--model", trained)
    record_check(f"train: 100 - mIoU after {TRAINING_STEPS} steps", 100 - read_miou("trained"), 35)
