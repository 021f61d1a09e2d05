"""One training step on the CPU: our kernels against plain torch's gather, mm and index_add.

usage: python -m bench.training RECIPE --data DIR
"""

import argparse
import time
from pathlib import Path

import numpy as np
import torch

from bench.timing import describe_machine, print_table
from lidar_seg_ros.datasets import open_dataset
from lidar_seg_ros.model.class_set import ClassSet
from lidar_seg_ros.sparse.autograd import apply_batch_norm
from lidar_seg_ros.sparse.backend import ConvType
from lidar_seg_ros.sparse.numba_backend.backend import NumbaBackend
from lidar_seg_ros.training.data.batches import BatchDataset
from lidar_seg_ros.training.loss import build_loss
from lidar_seg_ros.training.recipe import load_recipe
from lidar_seg_ros.training.trainer import Trainer

WARM_UP_STEPS = 2


class PlainTorchBackend(NumbaBackend):
    """One gather, one mm for each offset, and one index_add. Converting our kernel maps for it is not timed."""

    conversion_s = 0.0
    apply_batch_norm = staticmethod(apply_batch_norm)

    def build_grid(self, keys, levels):
        return super().build_grid(keys, levels), {}

    def convolve(self, grid, spec, inputs, weight):
        kernel_maps, index_lists = grid
        x = torch.cat(inputs, dim=1) if len(inputs) > 1 else inputs[0]
        if spec.conv_type is ConvType.POINT:
            return x @ weight[0]
        if spec not in index_lists:
            start = time.perf_counter()
            index_lists[spec] = convert_kernel_map(kernel_maps[spec])
            self.conversion_s += time.perf_counter() - start
        sources, targets, pair_counts = index_lists[spec]
        gathered = x.index_select(0, sources).split(pair_counts)
        products = torch.cat([rows @ matrix for rows, matrix in zip(gathered, weight, strict=True)])
        return x.new_zeros(kernel_maps[spec].target_rows, weight.shape[2]).index_add_(0, targets, products)


def convert_kernel_map(kernel_map):
    """Return the source rows and target rows of all pairs, grouped by offset, and each offset's pair count."""
    starts, stops = kernel_map.bounds.transpose(2, 1, 0)
    counts = (stops - starts).ravel()
    pair_indices = np.repeat(starts.ravel() - counts.cumsum() + counts, counts) + np.arange(counts.sum())
    pairs = kernel_map.rows[pair_indices].astype(int)
    tile_starts = np.repeat(np.arange(starts.size) % starts.shape[1] * kernel_map.tile_rows, counts)
    targets = tile_starts + (pairs & 255)
    return torch.from_numpy(pairs >> 8), torch.from_numpy(targets), (stops - starts).sum(axis=1).tolist()


def time_steps(recipe, batches, loss_function, backend, step_count):
    """Return the mean ms of the batch, the gradients and the optimizer, and the last loss."""
    trainer = Trainer(recipe, recipe.build_model_config(), backend)
    durations_s = []
    for step in range(WARM_UP_STEPS + step_count):
        backend.conversion_s = 0.0
        times = [time.perf_counter()]
        batch = batches[step]
        times.append(time.perf_counter())
        loss = float(sum(trainer.backpropagate(batch, loss_function).values()))
        times.append(time.perf_counter())
        trainer.optimizer.step(recipe.learning_rate / 10)
        times.append(time.perf_counter())
        durations_s.append(np.diff(times) - [0, backend.conversion_s, 0])
    return 1000 * np.mean(durations_s[WARM_UP_STEPS:], axis=0), loss


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("recipe", type=Path)
    parser.add_argument("--data", type=Path, default=Path("data"))
    parser.add_argument("--steps", type=int, default=40)
    arguments = parser.parse_args()
    recipe = load_recipe(arguments.recipe)
    datasets = [open_dataset(arguments.data / name, "train") for name in recipe.datasets]
    batches = BatchDataset(datasets, recipe, ClassSet(recipe.classes))
    loss_function = build_loss(recipe.model_copy(update={"steps": 1}), batches, torch.device("cpu"))
    for step in range(WARM_UP_STEPS + arguments.steps):  # fills the scan cache, which the first back end would pay for
        batches[step]
    print(f"{describe_machine()}\n{arguments.recipe}: mean ms of {arguments.steps} steps")
    rows = []
    for name, backend in (("numba", NumbaBackend()), ("plain torch", PlainTorchBackend())):
        means_ms, loss = time_steps(recipe, batches, loss_function, backend, arguments.steps)
        rows.append([name, *means_ms, means_ms.sum(), loss])
    print_table(rows, ["", "batch", "gradients", "optimizer", "step", "last loss"], floatfmt=[*[".1f"] * 5, ".3f"])
    print(f"ratio: gradients {rows[1][2] / rows[0][2]:.1f}x, step {rows[1][4] / rows[0][4]:.1f}x")


if __name__ == "__main__":
    main()
