"""Checkpoints: model files that also hold a trainer's recipe and optimizer state."""

import json
import logging
from pathlib import Path

import torch

from lidar_seg_ros.common.errors import InputError
from lidar_seg_ros.io.atomic_write import write_atomically
from lidar_seg_ros.model.migrations import encode_json_tensor
from lidar_seg_ros.model.serialization import Model, load_model, save_model
from lidar_seg_ros.training.recipe import Recipe
from lidar_seg_ros.training.trainer import Trainer

logger = logging.getLogger(__name__)

_PATH_KEYS = {"classes", "start_from", "teacher"}  # compared by content, because a run may move to another directory
_AVERAGE_PREFIX = "average."
_ADVICE = "remove it or choose another output"


def save_checkpoint(trainer: Trainer, fingerprints: dict[str, str], path: Path) -> None:
    """`fingerprints` maps a recipe key to the digest of the files that it names."""
    state = trainer.optimizer.get_state() | {
        "recipe": encode_json_tensor(trainer.recipe.model_dump_json()),
        "steps_done": torch.tensor(trainer.steps_done),
        "fingerprints": encode_json_tensor(json.dumps(fingerprints)),
    }
    if trainer.recipe.ema_decay:
        state |= trainer.averaged_network.state_dict(prefix=_AVERAGE_PREFIX)
    with write_atomically(path, replace=True) as temporary_path:
        save_model(Model(trainer.config, trainer.network, state), temporary_path)


def read_checkpoint(trainer: Trainer, fingerprints: dict[str, str], path: Path) -> Model:
    """Load the checkpoint at `path`. Raises InputError unless it belongs to the run of `trainer`."""
    checkpoint = load_model(path)
    try:
        saved_recipe = Recipe.model_validate_json(checkpoint.training_state["recipe"].numpy().tobytes())
        saved_fingerprints = dict(json.loads(checkpoint.training_state["fingerprints"].numpy().tobytes()))
    except (KeyError, ValueError) as error:
        raise InputError(f"{path} holds no recipe, so it is not a checkpoint: {_ADVICE}") from error
    changed = [key for key, value in trainer.recipe if key not in _PATH_KEYS and getattr(saved_recipe, key) != value]
    # Colours are not compared: they do not affect training, and a release may change the standard ones.
    saved_classes, classes = (
        [(c.name, c.file_id) for c in config.classes] for config in (checkpoint.config, trainer.config)
    )
    if saved_classes != classes:
        changed.append("classes")
    if changed:
        raise InputError(f"{path} is from another recipe ({', '.join(changed)}): {_ADVICE}")
    if not saved_fingerprints:
        logger.warning("%s does not record its inputs: assuming that the data sets and start_from are unchanged", path)
    elif changed := [key for key, digest in fingerprints.items() if saved_fingerprints.get(key) != digest]:
        raise InputError(f"{path} was trained with other files for {', '.join(changed)}: {_ADVICE}")
    return checkpoint


def restore_checkpoint(trainer: Trainer, checkpoint: Model) -> None:
    trainer.steps_done = int(checkpoint.training_state["steps_done"])
    trainer.network.load_state_dict(checkpoint.network.state_dict())
    if trainer.recipe.ema_decay:
        for name, tensor in trainer.averaged_network.state_dict(prefix=_AVERAGE_PREFIX).items():
            tensor.copy_(checkpoint.training_state[name])
    trainer.optimizer.load_state(checkpoint.training_state)
