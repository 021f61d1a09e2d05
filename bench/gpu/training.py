"""The time of a training step on a GPU, against spconv, and by kernel."""

from functools import partial

import numpy as np
import torch

from bench.gpu.inference import create_gpu_backends, print_profile
from bench.timing import print_table, time_jobs
from lidar_seg_ros.preprocessing.features import compute_shape_features
from lidar_seg_ros.preprocessing.preprocessor import Preprocessor
from lidar_seg_ros.sparse.factory import create_backend
from lidar_seg_ros.sparse.voxels import collate_keys
from lidar_seg_ros.training.data.batches import Batch
from lidar_seg_ros.training.loss import SegmentationLoss
from lidar_seg_ros.training.recipe import load_recipe
from lidar_seg_ros.training.trainer import Trainer

SCANS_PER_STEP = 4


def compile_kernels(recipe_path, backend_name):
    points = np.random.default_rng(0).uniform(2, 20, (2000, 3)).astype(np.float32)
    _create_step(load_recipe(recipe_path), create_backend(backend_name), points)()


def time_steps(recipe_paths, points):
    """Time forward, backward and the optimizer on SCANS_PER_STEP copies of a scan. The batch is prepared once."""
    for path in recipe_paths:
        recipe = load_recipe(path)
        scan = Preprocessor(recipe.build_model_config().preprocessing).process_scan(points)
        steps = {
            name: _create_step(recipe, backend, scan.network_points) for name, backend in create_gpu_backends().items()
        }
        durations_ms = time_jobs({name: partial(_run_synchronized, step) for name, step in steps.items()}, 2)
        medians = {name: np.median(durations) for name, durations in durations_ms.items()}
        print_table([[name, ms, ms / medians["triton"]] for name, ms in medians.items()], [path.name, "ms", "ratio"])
        torch.cuda.set_sync_debug_mode("error")
        try:
            steps["triton"]()
        finally:
            torch.cuda.set_sync_debug_mode("default")
        print("The triton step does not synchronize with the host.")
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
            _run_synchronized(steps["triton"])
        print_profile(path.name, profile, 1)


def _create_step(recipe, backend, points):
    trainer = Trainer(recipe, recipe.build_model_config(), backend)
    class_count = trainer.network.head.out_features
    loss_function = SegmentationLoss(np.eye(class_count, dtype=bool), np.ones(class_count, int), 0, 1, backend.device)
    voxels, features = compute_shape_features(points, recipe.voxel_size)
    keys = collate_keys([voxels.keys] * SCANS_PER_STEP)
    arrays = keys, np.tile(features, (SCANS_PER_STEP, 1)), (keys >> 12) % class_count
    tensors = map(torch.from_numpy, arrays)
    batch = Batch(*(tensor.pin_memory() if backend.device.type == "cuda" else tensor for tensor in tensors))

    def run_step():
        trainer.backpropagate(batch, loss_function)
        trainer.optimizer.step(1e-4)

    return run_step


def _run_synchronized(step):
    step()
    torch.cuda.synchronize()
