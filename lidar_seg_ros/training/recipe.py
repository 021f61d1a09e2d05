"""Recipes: flat YAML files that fully specify a training run."""

import math
from pathlib import Path
from typing import Annotated, Any

from pydantic import Field, model_validator

from lidar_seg_ros.common.config import expand_user_path, read_yaml, validate_content
from lidar_seg_ros.common.errors import InputError
from lidar_seg_ros.model.class_set import ClassSet, list_builtin_class_sets
from lidar_seg_ros.model.network import ArchitectureConfig
from lidar_seg_ros.model.serialization import ModelConfig, load_model, resolve_model_path
from lidar_seg_ros.preprocessing.preprocessor import PreprocessingConfig

Fraction = Annotated[float, Field(ge=0, le=1)]
_SENSOR_MODES = ("point_drop", "row_drop", "other_layout", "rig", "scan_pattern", "sweeps", "low_mount")
_KEYS_WITHOUT_INTENSITY = ("simulated", "simulated_objects", "simulated_debris", "precipitation")


class Recipe(ArchitectureConfig, PreprocessingConfig, frozen=True):
    """docs/training.md explains the keys. Checkpoints store their recipe, so a default must keep its meaning."""

    datasets: tuple[str, ...] = ()
    classes: str = "semantickitti19"
    start_from: Path | None = None
    teacher: Path | None = None

    sequence_layouts: dict[str, Fraction] = Field(default={})
    point_drop: Fraction = 0.15
    row_drop: Fraction = 0.2
    other_layout: Fraction = 0.2
    rig: Fraction = 0
    scan_pattern: Fraction = 0
    sweeps: Fraction = 0
    low_mount: Fraction = 0

    simulated: Fraction = 0
    indoor: Fraction = 0
    simulated_objects: int = Field(default=0, ge=0, le=100)
    simulated_debris: int = Field(default=0, ge=0, le=100)
    pasted_objects: int = Field(default=0, ge=0, le=100)
    sectors: bool = True
    instance_mixing: bool = True
    people_mixing: Fraction = 0.8
    furniture_mixing: Fraction = 0
    slice_swap: Fraction = 0
    precipitation: Fraction = 0
    voxel_filter: Fraction = 0
    distortions: bool = True

    steps: int = Field(ge=1)
    scans_per_step: int = Field(ge=1)
    learning_rate: float = Field(gt=0)
    weight_decay: float = Field(ge=0)
    class_balance: Fraction
    lovasz_weight: float = Field(default=0, ge=0)
    distillation_weight: float = Field(default=1, ge=0)
    ema_decay: float = Field(default=0, ge=0, lt=1)
    freeze_batch_norm: bool = False
    initial_model_weight: Fraction = 0
    class_offsets: dict[str, float] = Field(default={})
    temperature: float = Field(default=1, ge=0.1, le=10)
    seed: int = Field(default=0, ge=0, lt=1 << 63)

    @model_validator(mode="after")
    def _check_consistency(self) -> "Recipe":
        if (total := sum(getattr(self, mode) for mode in _SENSOR_MODES)) > 1 + 1e-9:
            raise ValueError(f"{', '.join(_SENSOR_MODES)} must add up to 1 at most, got {total:g}")
        total = sum(self.sequence_layouts.values())
        if self.sequence_layouts and not math.isclose(total, 1, abs_tol=0.011):
            raise ValueError(f"the fractions in sequence_layouts must add up to 1, got {total:g}")
        if not self.datasets and self.simulated < 1:
            raise ValueError(f"datasets must name at least 1 data set unless simulated is 1, got {self.simulated:g}")
        if self.features == "raw" and (keys := [key for key in _KEYS_WITHOUT_INTENSITY if getattr(self, key)]):
            raise ValueError(f"simulated points have no intensity: remove {' and '.join(keys)}, or use shape features")
        if self.initial_model_weight and not self.start_from:
            raise ValueError("initial_model_weight needs a model in start_from to interpolate with")
        return self

    @property
    def sensor_mode_probabilities(self) -> dict[str, float]:
        """The probability of each sensor mode. The remainder is the sequence's sensor."""
        probabilities = {mode: getattr(self, mode) for mode in _SENSOR_MODES}
        return probabilities | {"sequence_layout": max(0, 1 - sum(probabilities.values()))}

    def build_model_config(self) -> ModelConfig:
        return ModelConfig(
            architecture=ArchitectureConfig(**self.model_dump(include=set(ArchitectureConfig.model_fields))),
            preprocessing=PreprocessingConfig(**self.model_dump(include=set(PreprocessingConfig.model_fields))),
            classes=ClassSet(self.classes).get_model_classes(),
        )


def load_recipe(path: Path) -> Recipe:
    """Resolve paths against the recipe's directory. `start_from` supplies the architecture and the preprocessing."""
    content = read_yaml(path, dict[str, Any])
    if isinstance(classes := content.get("classes"), str) and classes not in list_builtin_class_sets():
        content["classes"] = str(path.parent / expand_user_path(classes))
    if isinstance(teacher := content.get("teacher"), str):
        content["teacher"] = _resolve_model(teacher, path.parent)
    if isinstance(start_from := content.get("start_from"), str):
        content["start_from"] = _resolve_model(start_from, path.parent)
        config = load_model(content["start_from"]).config
        fixed_values = config.architecture.model_dump(mode="json") | {"features": config.preprocessing.features}
        for key, expected in fixed_values.items():
            if content.get(key, expected) != expected:
                raise InputError(f"{path}: {key} must be omitted or be {expected} as in start_from, got {content[key]}")
        content = config.preprocessing.model_dump() | fixed_values | content
    return validate_content(content, Recipe, str(path))


def _resolve_model(name: str, recipe_directory: Path) -> Path:
    """Return the file of a shipped model's name, or of a path relative to `recipe_directory`."""
    return resolve_model_path("default" if name == "shipped" else name, recipe_directory)
