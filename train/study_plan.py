"""The runs of the cross-domain study: their recipes, class sets and evaluation splits."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, NamedTuple

from lidar_seg_ros.common.config import read_yaml
from lidar_seg_ros.common.errors import InputError
from lidar_seg_ros.datasets import Split, open_dataset
from lidar_seg_ros.model.class_set import LabelSpace
from lidar_seg_ros.model.network import ArchitectureConfig

# Recipes in this directory.
PLAIN = "study-plain"
SUBSAMPLED = "study-subsampled"
CROSS_SENSOR = "cross-sensor"

TEN_CLASS_SETS = ("complete10", "xmuda10")
SEEDS = (0, 1, 2)
# The keys that the full setting takes from minkunet34.yaml.
_MINKUNET_KEYS = (*ArchitectureConfig.model_fields, "voxel_size", "steps", "scans_per_step", "learning_rate", "sectors")


class Run(NamedTuple):
    recipe: str
    classes: str
    source: LabelSpace = "semantickitti"
    seed: int = 0

    @property
    def name(self) -> str:
        return f"{self.source}_{self.recipe}_{self.classes}_seed{self.seed}"


@dataclass(frozen=True)
class Study:
    roots: Mapping[LabelSpace, Path]
    setting: Literal["full", "sample"]
    step_count: int | None = None  # overrides the recipes' `steps`

    def check_datasets(self) -> None:
        """Raise InputError unless both splits of every root can be indexed and have the expected label space."""
        for label_space, root in self.roots.items():
            for split in ("train", "val"):
                if (actual := open_dataset(root, split).label_space) != label_space:
                    raise InputError(f"--{label_space} {root} contains {actual}: expected {label_space}")

    def list_runs(self) -> list[Run]:
        """Return the runs, longest first, which minimizes the idle time of the workers at the end."""
        return [
            *(
                Run(recipe, classes)
                for classes in ("common6", *TEN_CLASS_SETS)
                for recipe in (CROSS_SENSOR, SUBSAMPLED)
            ),
            *(Run(recipe, "complete10", seed=seed) for recipe in (PLAIN, SUBSAMPLED) for seed in SEEDS[1:]),
            *(Run(PLAIN, classes, source) for source in self.roots for classes in TEN_CLASS_SETS),
        ]

    def build_recipe(self, run: Run) -> dict[str, Any]:
        recipe = _read_recipe(run.recipe)
        recipe |= {"datasets": [str(self.roots[run.source])], "classes": run.classes, "seed": run.seed}
        if self.setting == "full":
            minkunet_recipe = _read_recipe("minkunet34")
            recipe |= {key: minkunet_recipe[key] for key in _MINKUNET_KEYS}
        if run.source == "a2d2":  # its scans are already cropped to one camera's field of view
            recipe["sectors"] = False
        return recipe | {"steps": self.step_count or recipe["steps"]}

    def get_split(self, run: Run, target: LabelSpace) -> Split:
        """The sample has very few A2D2 validation scans, so models not trained on A2D2 are scored on all of it."""
        return "all" if self.setting == "sample" and target == "a2d2" and run.source != "a2d2" else "val"


def _read_recipe(name: str) -> dict[str, Any]:
    return read_yaml(Path(__file__).with_name(f"{name}.yaml"), dict[str, Any])
