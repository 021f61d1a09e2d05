"""Class sets: mappings from raw class ids and from model classes to a common list of classes."""

import colorsys
from collections.abc import Sequence
from difflib import get_close_matches
from functools import cache
from pathlib import Path
from typing import Literal, get_args

import numpy as np
from pydantic import Field

from lidar_seg_ros.common.arrays import IntArray
from lidar_seg_ros.common.config import StrictModel, expand_user_path, read_yaml
from lidar_seg_ros.common.errors import InputError
from lidar_seg_ros.model.classes import STANDARD_CLASSES, Colour, PointClass, RawId

LabelSpace = Literal["semantickitti", "nuscenes", "a2d2"]  # the numbering that raw class ids follow
LABEL_SPACES: tuple[LabelSpace, ...] = get_args(LabelSpace)
IGNORE_INDEX = -1  # a valid class that is not in the class set
UNKNOWN_INDEX = -2  # a raw id that neither the label space nor the class set defines

_UNLABELED_CLASS = STANDARD_CLASSES[0]
_STANDARD_CLASS_BY_NAME = {point_class.name: point_class for point_class in STANDARD_CLASSES}
_BUILTIN_DIRECTORY = Path(__file__).with_name("class_sets")
_MAX_CLASS_COUNT = 255  # labels are uint8, and 0 is unlabeled
_RAW_ID_COUNT = 1 << 16
_MIN_GENERATED_ID = 1000  # for classes without a SemanticKITTI id

_RawClasses = dict[LabelSpace, tuple[RawId | str, ...]]  # raw class ids or names


class ClassEntry(StrictModel, frozen=True):
    truth: _RawClasses  # the ground-truth classes that map to this class
    predicted: tuple[str, ...] = ()  # the model classes that map to it, in addition to one of the same name
    # Used only in training. An id that several classes list is a partial label: any of them is correct.
    taught_by: _RawClasses = Field(default={})
    colour: Colour | None = None


def get_raw_classes(label_space: LabelSpace) -> dict[int, str]:
    """Return the name of every raw class id of `label_space`."""
    return _load_raw_classes()[label_space]


@cache
def _load_raw_classes() -> dict[LabelSpace, dict[int, str]]:
    return read_yaml(Path(__file__).with_name("raw_classes.yaml"), dict[LabelSpace, dict[int, str]])


def list_builtin_class_sets() -> list[str]:
    return sorted(path.stem for path in _BUILTIN_DIRECTORY.glob("*.yaml"))


class ClassSet:
    """A list of classes for training or scoring.

    Args:
        name: the name of a built-in set, or the path of a YAML file with the same schema.
        entries: the classes; if given, no file is read.

    Raises:
        InputError: the set does not exist or is invalid.
    """

    def __init__(self, name: str | Path, entries: dict[str, ClassEntry] | None = None) -> None:
        builtin_names = list_builtin_class_sets()
        self.path = _BUILTIN_DIRECTORY / f"{name}.yaml" if name in builtin_names else expand_user_path(name)
        if entries is None and not self.path.is_file():
            raise InputError(f"unknown class set {str(name)!r}: expected a file, or one of {', '.join(builtin_names)}")
        self.name = self.path.stem
        self.classes = entries or read_yaml(self.path, dict[str, ClassEntry])
        self._ignored_entry = self.classes.pop(_UNLABELED_CLASS.name, ClassEntry(truth={}))
        if not 1 <= len(self.classes) <= _MAX_CLASS_COUNT:
            raise InputError(f"{self.path} must have 1 to {_MAX_CLASS_COUNT} classes, got {len(self.classes)}")
        self._lookup_tables = {label_space: self._build_lookup_table(label_space) for label_space in LABEL_SPACES}

    @classmethod
    def from_model_classes(cls, classes: tuple[PointClass, ...]) -> "ClassSet":
        """Return the built-in set with these model classes, or else a set that maps each `file_id` to its class."""
        # Colours are not compared: they may have changed since the model was trained.
        for builtin_set in map(cls, list_builtin_class_sets()):
            if _list_names_and_ids(builtin_set.get_model_classes()) == _list_names_and_ids(classes):
                return builtin_set
        entries = {
            point_class.name: ClassEntry(truth={"semantickitti": (point_class.file_id,)}) for point_class in classes[1:]
        }
        return cls("model-defined", entries)

    def get_lookup_table(self, label_space: LabelSpace) -> IntArray:
        """Return the (65536,) int16 table from a raw id to a class index, `IGNORE_INDEX` or `UNKNOWN_INDEX`."""
        return self._lookup_tables[label_space]

    def get_training_targets(self, label_space: LabelSpace) -> dict[int, tuple[int, ...]]:
        """Return the sorted candidate class indices of each raw id that is trained on."""
        table = self._lookup_tables[label_space]
        candidates = {int(raw_id): {int(table[raw_id])} for raw_id in np.flatnonzero(table >= 0)}
        for index, entry in enumerate(self.classes.values()):
            for raw_id in self._resolve_raw_ids(entry.taught_by, label_space):
                candidates.setdefault(raw_id, set()).add(index)
        return {raw_id: tuple(sorted(indices)) for raw_id, indices in candidates.items()}

    def map_predictions(self, class_names: Sequence[str]) -> IntArray:
        """Return the class index, or `IGNORE_INDEX`, of each model class in `class_names`."""
        explicit_indices: dict[str, int] = {}
        for index, (entry_name, entry) in enumerate(self.classes.items()):
            for name in entry.predicted:
                if name not in class_names and name not in _STANDARD_CLASS_BY_NAME and entry_name not in class_names:
                    raise InputError(
                        f"{self.path}: unknown predicted class {name!r}: "
                        f"expected one of the model's classes, {', '.join(class_names[1:])}"
                    )
                if explicit_indices.setdefault(name, index) != index:
                    raise InputError(f"{self.path}: two classes list {name!r} as predicted")
        index_by_name = {name: index for index, name in enumerate(self.classes)} | explicit_indices
        return np.array([index_by_name.get(name, IGNORE_INDEX) for name in class_names])

    def get_model_classes(self) -> tuple[PointClass, ...]:
        """Return the output classes of a model trained on this set, starting with unlabeled."""
        classes = [_UNLABELED_CLASS]
        used_ids = set(np.flatnonzero(self._lookup_tables["semantickitti"] != UNKNOWN_INDEX).tolist())
        unused_ids = (raw_id for raw_id in range(_MIN_GENERATED_ID, _RAW_ID_COUNT) if raw_id not in used_ids)
        for index, (name, entry) in enumerate(self.classes.items()):
            used_colours = {point_class.colour for point_class in classes}
            colour = entry.colour or _select_colour((*entry.predicted, name), used_colours, index)
            file_id = (self._resolve_raw_ids(entry.truth, "semantickitti") or [next(unused_ids)])[0]
            classes.append(PointClass(name=name, colour=colour, file_id=file_id))
        return tuple(classes)

    def check_class_ids(self, raw_ids: IntArray, label_space: LabelSpace, source: object) -> None:
        """Raise an InputError that names `source` if neither `label_space` nor this set defines one of `raw_ids`."""
        indices = self._lookup_tables[label_space].take(raw_ids)
        if indices.min(initial=0) == UNKNOWN_INDEX:
            unknown_ids = ", ".join(map(str, np.unique(raw_ids[indices == UNKNOWN_INDEX])[:5]))
            raise InputError(
                f"{source} has the unknown class id {unknown_ids}: expected an id of {label_space}, "
                f"or one that the class set {self.name} lists"
            )

    def _build_lookup_table(self, label_space: LabelSpace) -> IntArray:
        table = np.full(_RAW_ID_COUNT, UNKNOWN_INDEX, np.int16)
        training_ids = [
            raw_id for entry in self.classes.values() for raw_id in self._resolve_raw_ids(entry.taught_by, label_space)
        ]
        ignored_ids = self._resolve_raw_ids(self._ignored_entry.truth, label_space)
        table[[*get_raw_classes(label_space), *training_ids, *ignored_ids]] = IGNORE_INDEX
        for index, entry in enumerate(self.classes.values()):
            for raw_id in self._resolve_raw_ids(entry.truth, label_space):
                if table[raw_id] >= 0:
                    raise InputError(f"{self.path} lists the {label_space} id {raw_id} twice")
                table[raw_id] = index
        return table

    def _resolve_raw_ids(self, raw_classes: _RawClasses, label_space: LabelSpace) -> list[int]:
        id_by_name = {name: raw_id for raw_id, name in get_raw_classes(label_space).items()}
        items = raw_classes.get(label_space, ())
        for item in items:
            if isinstance(item, str) and item not in id_by_name:
                suggestions = ", ".join(get_close_matches(item, id_by_name, cutoff=0))
                raise InputError(
                    f"{self.path}: {label_space} has no class {item!r}: expected an id, or a name such as {suggestions}"
                )
        return [id_by_name[item] if isinstance(item, str) else item for item in items]


def _list_names_and_ids(classes: Sequence[PointClass]) -> list[tuple[str, int]]:
    return [(point_class.name, point_class.file_id) for point_class in classes]


def _select_colour(class_names: Sequence[str], used_colours: set[Colour], class_index: int) -> Colour:
    """Return the first unused standard colour of `class_names`, or else one generated from `class_index`."""
    for name in class_names:
        if name in _STANDARD_CLASS_BY_NAME and (colour := _STANDARD_CLASS_BY_NAME[name].colour) not in used_colours:
            return colour
    # Golden-ratio steps distribute any number of hues evenly.
    red, green, blue = (round(255 * channel) for channel in colorsys.hsv_to_rgb(class_index * 0.618 % 1, 0.7, 1))
    return red, green, blue
