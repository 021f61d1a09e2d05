"""Validation of parsed content against a schema, with error messages in the terms of the user's file."""

import reprlib
from collections.abc import Mapping
from difflib import get_close_matches
from typing import Any, TypeVar

import pydantic

from lidar_seg_ros.common.errors import InputError

Schema = TypeVar("Schema")
_MAX_REPORTED_ERRORS = 5

# The expected value, by pydantic's error type or else by its first word.
_EXPECTED_BY_ERROR_TYPE = {
    "greater_than": "a number above {gt}",
    "greater_than_equal": "a number of {ge} or more",
    "less_than": "a number below {lt}",
    "less_than_equal": "a number of {le} or less",
    "multiple_of": "a multiple of {multiple_of}",
    "too_short": "at least {min_length} items",
    "too_long": "at most {max_length} items",
    "string_too_short": "at least {min_length} characters",
    "string_too_long": "at most {max_length} characters",
    "string_pattern_mismatch": "text of the form {pattern}",
    "literal_error": "{expected}",
    "enum": "{expected}",
    "invalid_key": "text as the key",
    "finite": "a finite number",
    "float": "a number",
    "int": "an integer",
    "bool": "true or false",
    "string": "text",
    "path": "a path",
    "none": "no value",
    **dict.fromkeys(("list", "tuple", "set", "sequence"), "a list"),
    **dict.fromkeys(("dict", "mapping", "model", "dataclass"), "a mapping of keys to values"),
}


def validate_content(content: Any, schema: type[Schema], source: str) -> Schema:
    """Convert `content` to `schema`. Raises InputError with `source` and the first validation errors."""
    try:
        return pydantic.TypeAdapter(schema).validate_python(content)
    except pydantic.ValidationError as error:
        # A union reports one error for each of its types.
        details_by_location: dict[tuple[str, ...], list[Mapping[str, Any]]] = {}
        for detail in error.errors(include_url=False):
            details_by_location.setdefault(_get_location(content, detail), []).append(detail)
            if len(details_by_location) == _MAX_REPORTED_ERRORS:
                break
        known_keys = list(getattr(schema, "model_fields", ()))
        messages = (
            ": ".join([*location, _describe_errors(details, known_keys)])
            for location, details in details_by_location.items()
        )
        raise InputError(f"{source}: {'; '.join(messages)}") from error


def _get_location(content: Any, detail: Mapping[str, Any]) -> tuple[str, ...]:
    """Return the keys and list items that lead to the error, without the type names that pydantic inserts."""
    location = []
    for index, part in enumerate(detail["loc"], 1):
        label = f"item {part + 1}" if isinstance(part, int) and not isinstance(content, dict) else str(part)
        if (isinstance(content, dict) and part in content) or (
            isinstance(content, list | tuple) and part in range(len(content))
        ):
            content = content[part]
            location.append(label)
        elif detail["type"] == "missing" and index == len(detail["loc"]):
            location.append(label)
    return tuple(location)


def _describe_errors(details: list[Mapping[str, Any]], known_keys: list[str]) -> str:
    first = details[0]
    if first["type"] == "missing":
        return "expected a value, got none"
    if first["type"] == "extra_forbidden":
        suggestions = get_close_matches(str(first["loc"][-1]), known_keys, 1)
        return "unknown key" + "".join(f" (did you mean {key}?)" for key in suggestions)
    if first["type"] in ("value_error", "assertion_error"):  # raised by a validator of ours
        return str(first["ctx"]["error"])
    expected = " or ".join(dict.fromkeys(map(_describe_expected, details)))
    return f"expected {expected}, got {'no value' if first['input'] is None else reprlib.repr(first['input'])}"


def _describe_expected(detail: Mapping[str, Any]) -> str:
    error_type = detail["type"]
    key = error_type if error_type in _EXPECTED_BY_ERROR_TYPE else error_type.partition("_")[0]
    return _EXPECTED_BY_ERROR_TYPE.get(key, "another value").format_map(detail.get("ctx", {}))
