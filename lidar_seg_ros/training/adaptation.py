"""Unsupervised adaptation of a model to a sensor, by self-training.

The student is trained on the teacher's pseudo-labels, under beam dropping and object insertion. Half of each step is
simulated scenes with exact labels, without which the student would reinforce the teacher's errors.
"""

from collections.abc import Sequence
from copy import deepcopy
from functools import partial

import numpy as np
import torch
from torch import Tensor
from tqdm import tqdm

from lidar_seg_ros.common.arrays import PointCloud
from lidar_seg_ros.common.errors import InputError
from lidar_seg_ros.inference.labeling import segment_cloud
from lidar_seg_ros.inference.segmenter import Segmenter
from lidar_seg_ros.io.point_cloud import select_model_inputs
from lidar_seg_ros.model.class_set import ClassSet
from lidar_seg_ros.model.serialization import Model, ModelConfig
from lidar_seg_ros.sparse.backend import Backend
from lidar_seg_ros.training.data.batches import BatchDataset
from lidar_seg_ros.training.data.scene import MIN_POINT_COUNT
from lidar_seg_ros.training.data.transforms import apply_random_pose
from lidar_seg_ros.training.loss import build_loss
from lidar_seg_ros.training.pseudo_labels import PseudoLabeledDataset, build_scene, compute_scene_logits
from lidar_seg_ros.training.recipe import Recipe
from lidar_seg_ros.training.trainer import Trainer
from lidar_seg_ros.training.weight_averaging import interpolate_weights, update_batch_norm_stats

DEFAULT_STEP_COUNT = 600
MAX_SCAN_COUNT = 48
_MAX_POINTS_PER_SCAN = 200_000  # more add time and no accuracy
_CALIBRATION_SCAN_COUNT = 8
_HELD_OUT_STEP_COUNT = 30
# The loss falls by about 5% on a sensor that the model was trained on, and by over 30% on one where it is weak.
_STUDENT_WEIGHT_PER_LOSS_REDUCTION = 2.5
_STUDENT_WEIGHT_RANGE = (0.1, 0.85)


def adapt(segmenter: Segmenter, scans: Sequence[PointCloud], steps: int) -> Model:
    """Return a new model, adapted on outputs of `select_network_inputs`. The result is deterministic."""
    clouds = [scan for scan in scans if scan.size >= MIN_POINT_COUNT]
    if not clouds:
        raise InputError(f"adaptation needs a scan with {MIN_POINT_COUNT:,} returns or more, and there is none")
    backend = segmenter.backend
    config = segmenter.model.config
    teacher = Model(config, deepcopy(segmenter.model.network).to(backend.device).eval(), {})
    if segmenter.uses_intensity:
        _adapt_batch_norm(teacher, backend, clouds)

    recipe = _build_recipe(config, steps)
    dataset = PseudoLabeledDataset(teacher, backend, clouds)
    batches = BatchDataset([dataset], recipe, ClassSet.from_model_classes(config.classes))
    loss_function = build_loss(recipe, batches, backend.device)
    trainer = Trainer(recipe, config, backend)
    trainer.network.load_state_dict(teacher.network.state_dict())
    held_out_batches = [batches[steps + index] for index in range(min(_HELD_OUT_STEP_COUNT, steps))]
    loss_before = trainer.evaluate_loss(held_out_batches, loss_function)
    with tqdm(desc="adapting", total=steps, unit="step", mininterval=1) as progress_bar:
        trainer.fit(batches, loss_function, lambda _: progress_bar.update(trainer.steps_done - progress_bar.n))
    loss_after = trainer.evaluate_loss(held_out_batches, loss_function)

    student = Model(config, trainer.network, {})
    interpolate_weights(student.network, teacher.network, 1 - compute_student_weight(loss_before, loss_after))
    _match_confidence(student, teacher, backend, clouds[:: -(-len(clouds) // _CALIBRATION_SCAN_COUNT)])
    student.network.cpu()
    return student


def compute_student_weight(loss_before: float, loss_after: float) -> float:
    """The student's weight in the interpolation with the teacher. If the loss barely fell, its change is noise."""
    loss_reduction = 1 - loss_after / max(loss_before, 1e-9)
    return float(np.clip(_STUDENT_WEIGHT_PER_LOSS_REDUCTION * loss_reduction, *_STUDENT_WEIGHT_RANGE))


def select_network_inputs(segmenter: Segmenter, cloud: PointCloud) -> PointCloud:
    """Return the points of `cloud` that reach the network, subsampled to about _MAX_POINTS_PER_SCAN at most."""
    kept_mask = segment_cloud(segmenter, cloud).kept
    sample_mask = np.random.default_rng(0).random(len(kept_mask)) * kept_mask.sum() < _MAX_POINTS_PER_SCAN
    return select_model_inputs(cloud, kept_mask & sample_mask)


def _build_recipe(config: ModelConfig, steps: int) -> Recipe:
    # Simulated points have no intensity, and distortions assume leveled ground.
    has_shape_features = config.preprocessing.features == "shape"
    return Recipe(
        **config.architecture.model_dump(),
        **config.preprocessing.model_dump(),
        datasets=("the scans",),
        point_drop=0.1,
        row_drop=0.2,
        other_layout=0,
        simulated=0.5 * has_shape_features,
        simulated_objects=10 * has_shape_features,
        distortions=has_shape_features,
        freeze_batch_norm=True,
        steps=steps,
        scans_per_step=4,
        learning_rate=0.001,
        weight_decay=0,
        class_balance=0,
        lovasz_weight=1,
    )


def _adapt_batch_norm(model: Model, backend: Backend, clouds: Sequence[PointCloud]) -> None:
    """Re-estimate the BatchNorm statistics, which raw features shift. With shape features this lowers the mIoU."""
    rng = np.random.default_rng(0)
    scenes = (build_scene(cloud, model.config)[0] for cloud in clouds)
    posed_scenes = (scene.replace_points(apply_random_pose(scene.points, rng)) for scene in scenes)
    update_batch_norm_stats(model.network, partial(compute_scene_logits, model, backend), posed_scenes)


def _match_confidence(student: Model, teacher: Model, backend: Backend, clouds: Sequence[PointCloud]) -> None:
    """Scale the logits of `student` so that its mean confidence on `clouds` equals that of `teacher`."""
    scenes = [build_scene(cloud, teacher.config)[0] for cloud in clouds]
    student_logits, teacher_logits = (
        torch.cat([compute_scene_logits(model, backend, scene)[0] for scene in scenes]) for model in (student, teacher)
    )
    scales = np.geomspace(0.2, 1, 15)
    confidences = [_compute_mean_confidence(student_logits * scale) for scale in scales]
    scale = float(np.interp(_compute_mean_confidence(teacher_logits), confidences, scales))
    student.network.scale_temperature(1 / scale)


def _compute_mean_confidence(logits: Tensor) -> float:
    return float(logits.softmax(dim=1).amax(dim=1).mean())
