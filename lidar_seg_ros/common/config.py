"""Loading of YAML and JSON files, validated against a schema."""

import json
import os
from pathlib import Path
from typing import Any

import pydantic
from ruamel.yaml import YAML
from ruamel.yaml.constructor import SafeConstructor
from ruamel.yaml.error import MarkedYAMLError, YAMLError

from lidar_seg_ros.common.errors import InputError
from lidar_seg_ros.common.validation import Schema
from lidar_seg_ros.common.validation import validate_content as validate_content


class StrictModel(pydantic.BaseModel, frozen=True, extra="forbid", allow_inf_nan=False):
    """An immutable model that rejects unknown keys and non-finite numbers."""


def expand_user_path(name: str | Path) -> Path:
    """Expand `~` in a path that did not pass through a shell."""
    return Path(os.path.expanduser(name))  # noqa: PTH111 (Path.expanduser raises for an unknown user)


class _UniqueKeyConstructor(SafeConstructor):
    """Names a duplicate key. ruamel.yaml's own check quotes both values, and skips a mapping with a merge key."""

    def flatten_mapping(self, node: Any) -> None:
        keys = set()
        for key_node, _ in node.value if node.merge is None else ():  # else it is already flattened
            if key_node.id == "scalar" and key_node.value != "<<":
                if (key := self.construct_object(key_node)) in keys:
                    line_number = key_node.start_mark.line + 1
                    raise InputError(f"line {line_number}: duplicate key {key!r}: expected each key once")
                keys.add(key)
        super().flatten_mapping(node)


def read_yaml(path: Path, schema: type[Schema]) -> Schema:
    """Read YAML 1.2, in which 040 is 40 and 1e-3 is a number. Raises InputError, also for a duplicate key."""
    loader = YAML(typ="safe", pure=True)
    loader.Constructor = _UniqueKeyConstructor
    try:
        content = loader.load(path.read_bytes())
    except InputError as error:
        raise InputError(f"{path}: {error}") from error
    except MarkedYAMLError as error:
        mark = error.problem_mark or error.context_mark
        raise InputError(
            f"{path} is not valid YAML at line {mark.line + 1}, column {mark.column + 1}: "
            "check the brackets, quotes and indentation (spaces, not tabs) up to there"
        ) from error
    except (YAMLError, ValueError, TypeError, AssertionError, RecursionError) as error:
        raise InputError(f"{path} is not valid YAML: expected UTF-8 text with plain keys and values") from error
    return validate_content(content, schema, str(path))


def read_json(path: Path, schema: type[Schema]) -> Schema:
    try:
        content = json.loads(path.read_bytes())
    except json.JSONDecodeError as error:
        raise InputError(
            f"{path} is not valid JSON at line {error.lineno}, column {error.colno}: "
            "check the brackets, quotes and commas up to there"
        ) from error
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is not valid JSON: expected UTF-8 text with plain keys and values") from error
    return validate_content(content, schema, str(path))
