"""Upgrades of stored models and checkpoints: one function for each past format version."""

import json
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

Metadata = dict[str, Any]
TrainingState = dict[str, Tensor]


def encode_json_tensor(text: str) -> Tensor:
    """Store JSON text as uint8, since all of a checkpoint's training state is tensors."""
    return torch.tensor(list(text.encode()), dtype=torch.uint8)


def _migrate_version_1(metadata: Metadata, training_state: TrainingState) -> None:
    metadata["preprocessing"]["features"] = "shape"
    if training_state:
        training_state["loss_scale"] = torch.tensor(1.0)


def _migrate_version_2(metadata: Metadata, training_state: TrainingState) -> None:
    if not training_state:
        return
    renamed_keys = {"taken_back": "initial_model_weight", "visitors": "instance_mixing"}
    recipe = dict(json.loads(training_state["recipe"].numpy().tobytes()))
    recipe = {renamed_keys.get(key, key): value for key, value in recipe.items()}
    training_state["recipe"] = encode_json_tensor(json.dumps(recipe))
    training_state["fingerprints"] = encode_json_tensor("{}")
    # Version 2 never skipped an update, and doubled the loss scale every 2,000 steps.
    training_state["adam_steps"] = training_state["steps_done"].float()
    training_state["loss_scale_age"] = training_state["steps_done"] % 2000


_MIGRATIONS: dict[int, Callable[[Metadata, TrainingState], None]] = {1: _migrate_version_1, 2: _migrate_version_2}
# The version also covers the meaning of the features and the names of the tensors.
FORMAT_VERSION = len(_MIGRATIONS) + 1


def migrate_model(metadata: Metadata, training_state: TrainingState) -> None:
    """Upgrade both arguments in place from `metadata["format_version"]` to FORMAT_VERSION."""
    for version in range(metadata["format_version"], FORMAT_VERSION):
        _MIGRATIONS[version](metadata, training_state)
    metadata["format_version"] = FORMAT_VERSION
