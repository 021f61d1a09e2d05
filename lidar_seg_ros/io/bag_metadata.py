"""What a bag stores besides its messages: the list of its files, `custom_data`, and the classes of labeled topics."""

import json
import logging
import re
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple

import yaml
from pydantic import AliasPath, BaseModel, Field, ValidationError

from lidar_seg_ros.common.config import read_yaml
from lidar_seg_ros.common.errors import InputError
from lidar_seg_ros.io.scan_files import is_scan_file

logger = logging.getLogger(__name__)

METADATA_NAME = "metadata.yaml"
REMOVE_METADATA_HINT = "remove its metadata.yaml to read the remaining messages"
_STORAGE_NAME_PATTERN = re.compile(r"(.*?)(?:_\d+)?\.(?:(bag)(?:\.active)?|(mcap|db3)(?:\.zstd)?)", re.I | re.S)
_CLASSES_KEY_PREFIX = "lidar_seg_classes:"  # followed by the topic
_CLASSES_FORMAT_VERSION = 1
# ROS 1 has no custom_data, so it is stored as a comment in a message definition, which the MD5 sum does not cover.
_COMMENT_PREFIX = "# lidar_seg custom_data: "

_ColourChannel = Annotated[int, Field(ge=0, le=255)]


class RecordedClass(NamedTuple):
    """A class of the model that labeled a bag, with the fields of `model.classes.PointClass`."""

    name: str
    colour: tuple[_ColourChannel, _ColourChannel, _ColourChannel]
    file_id: Annotated[int, Field(ge=0, lt=1 << 16)]


class _ClassRecord(BaseModel):
    format_version: Literal[1]
    classes: list[RecordedClass] = Field(min_length=1, max_length=256)


class TopicInfo(BaseModel):
    name: str = Field(validation_alias=AliasPath("topic_metadata", "name"))
    type: str = Field(validation_alias=AliasPath("topic_metadata", "type"))
    digest: str | None = Field(default=None, validation_alias=AliasPath("topic_metadata", "type_description_hash"))
    message_count: int = 0


class BagInfo(BaseModel):
    """The used part of metadata.yaml."""

    relative_file_paths: list[Path] = []
    topics_with_message_count: list[TopicInfo] | None = None
    custom_data: dict[Any, Any] | None = None


class _BagMetadata(BaseModel):
    rosbag2_bagfile_information: BagInfo


def find_storage_format(path: Path) -> str | None:
    """Return "bag", "mcap" or "db3" if the name of `path`, in any case, is that of a storage file."""
    match = _STORAGE_NAME_PATTERN.fullmatch(path.name)
    return (match[2] or match[3]).lower() if match else None


def is_bag(path: Path) -> bool:
    if not path.is_dir():
        return path.name == METADATA_NAME or find_storage_format(path) is not None
    if (path / METADATA_NAME).is_file():
        return True
    # A data set or a scan directory is not a bag, even if it contains one.
    return bool(_list_storage_files(path)) and not any(
        entry.is_dir() or is_scan_file(entry) for entry in path.glob("[!.]*")
    )


def resolve_storage_files(path: Path) -> tuple[list[Path], BagInfo | None]:
    """Return the storage files of the bag at `path` in order, and its metadata.yaml, if it has one."""
    if not path.exists():
        raise InputError(f"{path} does not exist")
    if not is_bag(path) and not _list_storage_files(path):
        raise InputError(f"{path} is not a bag: expected a rosbag2 directory, or a .mcap, .db3 or .bag file")
    if not path.is_dir() and path.name != METADATA_NAME:
        return [path], None
    directory = path if path.is_dir() else path.parent
    files = _list_storage_files(directory)
    if not (metadata_path := directory / METADATA_NAME).is_file():
        if (bag_count := len(set(map(_get_bag_name, files)))) > 1:
            raise InputError(f"{path} has no metadata.yaml, and holds {bag_count} bags: specify one of its files")
        return [file for file in files if file.stat().st_size] or files, None  # a killed recorder's last is empty
    invalid_error = InputError(f"{metadata_path} does not list the files of a rosbag2 bag: {REMOVE_METADATA_HINT}")
    try:
        info = read_yaml(metadata_path, _BagMetadata).rosbag2_bagfile_information
    except InputError as error:
        raise invalid_error from error
    listed_files = list(dict.fromkeys(directory / file.name for file in info.relative_file_paths))
    if not listed_files or not all(map(find_storage_format, listed_files)):
        raise invalid_error
    if missing_names := [file.name for file in listed_files if not file.is_file()]:
        raise InputError(f"{directory} lacks {', '.join(missing_names)}: {REMOVE_METADATA_HINT}")
    unlisted_files = _select_unlisted_files(files, listed_files)
    return sorted(listed_files + unlisted_files, key=_get_sort_key) if unlisted_files else listed_files, info


def parse_embedded_metadata(text: str) -> BagInfo:
    """Parse the copy of metadata.yaml in a storage file. The messages do not depend on it, so it may be invalid."""
    with suppress(yaml.YAMLError, ValueError, RecursionError):
        return BagInfo.model_validate(yaml.safe_load(text))
    return BagInfo()


def add_custom_data_comment(definition: str, custom_data: Mapping[str, str]) -> str:
    """Return a ROS 1 message definition that holds `custom_data` instead of any that it held before."""
    if definition.startswith(_COMMENT_PREFIX):
        definition = definition.partition("\n")[2]
    return f"{_COMMENT_PREFIX}{json.dumps(custom_data)}\n{definition}" if custom_data else definition


def parse_custom_data_comment(definition: str) -> dict[str, str]:
    if definition.startswith(_COMMENT_PREFIX):
        with suppress(ValueError, TypeError, RecursionError):
            return dict(json.loads(definition.partition("\n")[0].removeprefix(_COMMENT_PREFIX)))
    return {}


def format_model_classes(topic: str, classes: Iterable[Any]) -> dict[str, str]:
    """Return the `custom_data` entry for `classes`, which have the attributes of RecordedClass."""
    entries = [{name: getattr(point_class, name) for name in RecordedClass._fields} for point_class in classes]
    record = {"format_version": _CLASSES_FORMAT_VERSION, "classes": entries}
    return {_CLASSES_KEY_PREFIX + topic: json.dumps(record, separators=(",", ":"))}


def has_model_classes(topic: str, custom_data: Mapping[str, str]) -> bool:
    return _CLASSES_KEY_PREFIX + topic in custom_data


def parse_model_classes(topic: str, custom_data: Mapping[str, str]) -> list[RecordedClass] | None:
    """Return the classes that `custom_data` holds for `topic`. Raises InputError for an unknown format."""
    if not has_model_classes(topic, custom_data):
        return None
    try:
        return _ClassRecord.model_validate_json(custom_data[_CLASSES_KEY_PREFIX + topic]).classes
    except ValidationError as error:
        raise InputError(
            f"the class list of {topic} is damaged, or a newer release wrote it: "
            f"expected format version {_CLASSES_FORMAT_VERSION}"
        ) from error


def _select_unlisted_files(files: list[Path], listed_files: list[Path]) -> list[Path]:
    """Return the `files` that continue the split bag of `listed_files`, as a killed recorder leaves them."""
    listed_names = {file.name.removesuffix(".zstd") for file in listed_files}
    bag_names = set(map(_get_bag_name, listed_files))
    unlisted_files = []
    for file in files:
        if file.name.removesuffix(".zstd") in listed_names or not file.stat().st_size:
            continue
        if _get_bag_name(file) in bag_names:
            unlisted_files.append(file)
        else:
            logger.warning("%s is not read: metadata.yaml does not list it, and its name is that of another bag", file)
    if unlisted_files:
        logger.warning(
            "also reading %d storage file(s) that metadata.yaml does not list, from %s on",
            len(unlisted_files),
            unlisted_files[0],
        )
    return unlisted_files


def _get_bag_name(file: Path) -> tuple[str, str | None]:
    """Return the name without the split index, and the storage format."""
    return _STORAGE_NAME_PATTERN.sub(r"\1", file.name, count=1), find_storage_format(file)


def _get_sort_key(file: Path) -> str:
    """Return the key of the natural order, in which drive_9 precedes drive_10."""
    return re.sub(r"\d+", lambda digits: digits[0].zfill(20), file.name)


def _list_storage_files(directory: Path) -> list[Path]:
    """Return the storage files in order, without a compressed file whose decompressed copy is also present."""
    files = {path for path in directory.glob("[!.]*") if find_storage_format(path) and path.is_file()}
    return sorted((file for file in files if file.with_suffix("") not in files), key=_get_sort_key)
