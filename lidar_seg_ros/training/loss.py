"""Cross-entropy plus Lovász-softmax, for targets that may allow several classes."""

import numpy as np
import torch
from torch import Tensor

from lidar_seg_ros.common.arrays import BoolArray, IntArray
from lidar_seg_ros.common.distributed import all_gather_objects, all_reduce_sum
from lidar_seg_ros.common.errors import InputError
from lidar_seg_ros.training.data.batches import BatchDataset
from lidar_seg_ros.training.data.targets import IGNORED_TARGET
from lidar_seg_ros.training.recipe import Recipe

_MIN_CLASS_FREQUENCY = 0.002  # bounds the weight of rare classes
_FREQUENCY_SCAN_COUNT = 200  # class frequencies are counted on this many scans from the start of the run
_BIN_COUNT = 256


class SegmentationLoss:
    """Both terms are defined over the whole step. Each rank returns its voxels' contribution, and these add up.

    Args:
        allowed: (targets, classes): the classes that each target allows.
        target_counts: (targets,): class weight = frequency ** -class_balance.
    """

    def __init__(
        self,
        allowed: BoolArray,
        target_counts: IntArray,
        class_balance: float,
        lovasz_weight: float,
        device: torch.device,
    ) -> None:
        set_sizes = allowed.sum(axis=1)
        class_frequencies = target_counts / set_sizes @ allowed / target_counts.sum()
        weights = np.maximum(allowed @ class_frequencies, _MIN_CLASS_FREQUENCY) ** -class_balance
        # IGNORED_TARGET is -1 and indexes an appended row, which allows every class and has weight 0.
        allowed = np.vstack([allowed, allowed.any(axis=0)])
        is_single_class = np.append(set_sizes == 1, False)
        self._weights = torch.tensor([*weights, 0], dtype=torch.float32, device=device)
        self._allowed = torch.tensor(allowed, dtype=torch.float32, device=device)
        self._lovasz_weight = lovasz_weight
        # For each class, a target is 0 negative, 1 positive or 2 ambiguous.
        membership = np.where(allowed, np.where(is_single_class, 1, 2)[:, None], 0)
        self._is_positive = torch.tensor(membership == 1, dtype=torch.float32, device=device)
        histogram_offsets = (3 * np.arange(allowed.shape[1]) + membership) * _BIN_COUNT
        self._histogram_offsets = torch.tensor(histogram_offsets, dtype=torch.int32, device=device)

    def __call__(self, logits: Tensor, targets: Tensor) -> dict[str, Tensor]:
        """Return the scalar terms for (voxels, classes) `logits` and (voxels,) `targets`."""
        probabilities = logits.softmax(dim=1)
        terms = {"cross_entropy": self._compute_cross_entropy(probabilities, targets)}
        if self._lovasz_weight:
            terms["lovasz"] = self._lovasz_weight * self._compute_lovasz(probabilities, targets)
        return terms

    def _compute_cross_entropy(self, probabilities: Tensor, targets: Tensor) -> Tensor:
        """The weighted mean of -log(total probability of the allowed classes)."""
        allowed_probability = (probabilities * self._allowed[targets]).sum(dim=1)
        weights = self._weights[targets]
        return -((allowed_probability + 1e-12).log() * weights).sum() / all_reduce_sum(weights.sum()).clamp(min=1)

    def _compute_lovasz(self, probabilities: Tensor, targets: Tensor) -> Tensor:
        """Lovász-softmax over the classes present, with the errors ranked by a histogram.

        That is within 1 / _BIN_COUNT of the sorted form, takes linear time, and adds up over ranks.
        """
        errors = (self._is_positive[targets] - probabilities).abs().flatten()
        # Bin 0 holds the largest errors. A NaN stays in the loss, but must not become an index.
        bins = ((1 - errors.detach()) * _BIN_COUNT).int().clamp_(0, _BIN_COUNT - 1)
        cells = self._histogram_offsets[targets].flatten() + bins
        # Unlike bincount, index_add_ does not synchronize with the host.
        counts = cells.new_zeros(probabilities.shape[1] * 3 * _BIN_COUNT)
        counts = all_reduce_sum(counts.index_add_(0, cells, cells.new_ones(()).expand(len(cells))))
        negatives, positives, _ = counts.view(-1, 3, _BIN_COUNT).double().unbind(dim=1)
        class_sizes = positives.sum(dim=1, keepdim=True)
        # The increase of the Jaccard loss for each misclassified voxel. Within a bin, positives come first.
        unions = class_sizes + negatives.cumsum(dim=1)
        positive_slopes = (class_sizes > 0) / (unions - negatives).clamp(min=1)
        negative_slopes = (class_sizes - positives.cumsum(dim=1)) * positive_slopes / unions.clamp(min=1)
        slopes = torch.stack([negative_slopes, positive_slopes, 0 * positive_slopes], dim=1)
        slopes /= (class_sizes > 0).sum().clamp(min=1)
        return errors @ slopes.float().flatten().index_select(0, cells)


def build_loss(recipe: Recipe, batches: BatchDataset, device: torch.device) -> SegmentationLoss:
    """Count the class frequencies of the first batches. Raises InputError if those have no labeled point."""
    allowed = batches.targets.allowed
    step_count = min(-(-_FREQUENCY_SCAN_COUNT // recipe.scans_per_step), recipe.steps)
    targets = np.concatenate([batches[step].targets for step in range(step_count)])
    local_counts = np.bincount(targets[targets != IGNORED_TARGET], minlength=len(allowed))
    counts = np.sum(all_gather_objects(local_counts), axis=0)
    if not counts.any():
        raise InputError(
            f"the first {step_count * recipe.scans_per_step} scans drawn from {', '.join(recipe.datasets)} have no "
            f"point of a class of {recipe.classes}: label them, or remove the unlabeled scans"
        )
    return SegmentationLoss(allowed, counts, recipe.class_balance, recipe.lovasz_weight, device)
