"""A training run, from a recipe to a model file, with logging and checkpoints."""

import time
from collections.abc import Callable
from contextlib import closing
from functools import partial
from pathlib import Path

import torch
from torch import Tensor

from lidar_seg_ros.common.config import expand_user_path
from lidar_seg_ros.common.distributed import all_gather_objects, is_main_process
from lidar_seg_ros.common.errors import InputError
from lidar_seg_ros.datasets import open_dataset
from lidar_seg_ros.io.atomic_write import check_output_absent, write_atomically
from lidar_seg_ros.model.class_set import ClassSet
from lidar_seg_ros.model.serialization import Model, ModelConfig, load_model, save_model
from lidar_seg_ros.sparse.backend import Backend
from lidar_seg_ros.training.batch_loader import iter_batches
from lidar_seg_ros.training.checkpoint import read_checkpoint, restore_checkpoint, save_checkpoint
from lidar_seg_ros.training.data.batches import BatchDataset
from lidar_seg_ros.training.fingerprints import compute_data_fingerprint, compute_model_fingerprint
from lidar_seg_ros.training.loss import build_loss
from lidar_seg_ros.training.recipe import Recipe
from lidar_seg_ros.training.trainer import Trainer
from lidar_seg_ros.training.training_logger import TrainingLogger
from lidar_seg_ros.training.validation import Validator
from lidar_seg_ros.training.weight_averaging import interpolate_weights, update_batch_norm_stats

CHECKPOINT_INTERVAL_S = 60.0
_BATCH_NORM_STEPS = 150
_VALIDATION_COUNT = 10
_MIN_VALIDATION_INTERVAL = 200  # steps


def train_model(recipe: Recipe, data_directory: Path, output: Path, backend: Backend) -> None:
    """Train a model and write it to `output`. Resumes from the checkpoint beside `output`, if there is one."""
    check_output_absent(output)
    roots = [data_directory / expand_user_path(name) for name in recipe.datasets]
    datasets_by_root = {root: open_dataset(root, "train") for root in dict.fromkeys(roots)}
    datasets = [datasets_by_root[root] for root in roots]
    initial_model = load_model(recipe.start_from) if recipe.start_from else None
    teacher = load_model(recipe.teacher) if recipe.teacher else None
    class_set = ClassSet(recipe.classes)
    batches = BatchDataset(datasets, recipe, class_set, teacher.config.preprocessing.voxel_size if teacher else None)
    trainer = Trainer(recipe, recipe.build_model_config(), backend, teacher)
    logit_offsets = _build_logit_offsets(recipe, trainer.config, initial_model)
    loss_function = build_loss(recipe, batches, backend.device)
    fingerprints = {
        "datasets": compute_data_fingerprint(datasets),
        "start_from": compute_model_fingerprint(initial_model),
        "teacher": compute_model_fingerprint(teacher),
    }

    checkpoint_path = output.with_suffix(".checkpoint.safetensors")
    # Hosts need not have a common disk, so only the main process reads the checkpoint.
    has_checkpoint = is_main_process() and checkpoint_path.exists()
    checkpoint = read_checkpoint(trainer, fingerprints, checkpoint_path) if has_checkpoint else None
    if checkpoint := all_gather_objects(checkpoint)[0]:
        restore_checkpoint(trainer, checkpoint)
    elif initial_model:
        trainer.initialize_from(initial_model)

    if is_main_process():
        validator = Validator(list(datasets_by_root), trainer.config, class_set)
        with closing(TrainingLogger(output.with_suffix(".tensorboard"), trainer.steps_done, recipe.steps)) as logger:
            save = partial(save_checkpoint, trainer, fingerprints, checkpoint_path)
            trainer.fit(batches, loss_function, _ProgressReporter(trainer, validator, logger, save))
    else:
        trainer.fit(batches, loss_function, lambda _: None)
    if initial_model and recipe.initial_model_weight:
        _interpolate_with_initial_model(trainer, initial_model, batches)
    if is_main_process():
        with torch.no_grad():
            trainer.averaged_network.head.bias.add_(logit_offsets.to(backend.device))
        trainer.averaged_network.scale_temperature(recipe.temperature)
        with write_atomically(output) as temporary_path:
            save_model(Model(trainer.config, trainer.averaged_network, {}), temporary_path)
        checkpoint_path.unlink(missing_ok=True)


class _ProgressReporter:
    """The main process's `on_report` callback: validates, logs and saves checkpoints when each is due."""

    def __init__(
        self, trainer: Trainer, validator: Validator, logger: TrainingLogger, save_checkpoint: Callable[[], None]
    ) -> None:
        self._trainer = trainer
        self._validator = validator
        self._logger = logger
        self._save_checkpoint = save_checkpoint
        self._last_save_time = time.monotonic()
        self._last_validation_step = trainer.steps_done

    def __call__(self, scalars: dict[str, float]) -> None:
        trainer = self._trainer
        scores = {}
        interval = max(trainer.recipe.steps // _VALIDATION_COUNT, _MIN_VALIDATION_INTERVAL)
        if trainer.steps_done == trainer.recipe.steps or trainer.steps_done - self._last_validation_step >= interval:
            self._last_validation_step = trainer.steps_done
            model = Model(trainer.config, trainer.averaged_network, {})
            scores = self._validator.compute_scores(model, trainer.backend)
        self._logger.add_scalars(trainer.steps_done, scalars, scores)
        if time.monotonic() - self._last_save_time >= CHECKPOINT_INTERVAL_S:
            self._logger.flush()
            self._save_checkpoint()
            self._last_save_time = time.monotonic()


def _build_logit_offsets(recipe: Recipe, config: ModelConfig, initial_model: Model | None) -> Tensor:
    """A class that only `initial_model` has is ignored, so that one fine-tuning recipe serves any class set."""
    class_names = [point_class.name for point_class in config.classes[1:]]
    initial_names = [point_class.name for point_class in initial_model.config.classes] if initial_model else []
    if unknown := recipe.class_offsets.keys() - {*class_names, *initial_names}:
        raise InputError(f"class_offsets names {min(unknown)!r}, expected one of {', '.join(class_names)}")
    return torch.tensor([recipe.class_offsets.get(name, 0.0) for name in class_names])


def _interpolate_with_initial_model(trainer: Trainer, initial_model: Model, batches: BatchDataset) -> None:
    """Interpolate the weights and, unless they are frozen, estimate the BatchNorm statistics of the result."""
    recipe = trainer.recipe
    network = trainer.averaged_network
    initial_trainer = Trainer(recipe, trainer.config, trainer.backend)
    # The output of a class that the initial model lacks stays as trained.
    initial_trainer.network.load_state_dict(network.state_dict())
    initial_trainer.initialize_from(initial_model)
    interpolate_weights(network, initial_trainer.network, recipe.initial_model_weight)
    if not recipe.freeze_batch_norm:
        statistics_batches = iter_batches(batches, range(min(_BATCH_NORM_STEPS, recipe.steps)), trainer.backend.device)
        update_batch_norm_stats(network, partial(trainer.compute_logits, network), statistics_batches)
