"""Atomic creation of output files and directories."""

import fcntl
import os
import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory

from lidar_seg_ros.common.errors import InputError

_DIRECTORY_PREFIX = ".lidar-seg-"
_LOCK_NAME = ".lidar-seg.lock"  # locked for as long as the process that created the directory lives
_FILE_SUFFIX_PATTERN = re.compile(
    r"\.(bin|pcd|ply|las|laz|label|xyz|pts|ptx|e57|obj|csv|txt|np[yz]|h5|json|ya?ml|png|gif|rrd|pcap"
    r"|bag|active|mcap|db3?|sqlite3?|zip|tar|gz|bz2|lz4|zstd?)"
)


def check_output_absent(path: Path) -> None:
    if path.exists() or path.is_symlink():
        raise InputError(f"{path} already exists: remove it or specify another output")


def check_directory_name(path: Path) -> None:
    """Raise InputError if the output directory `path` is named like a file, which the user then expects."""
    if _FILE_SUFFIX_PATTERN.fullmatch(path.suffix.lower()):
        raise InputError(f"--output {path} would be a directory: this input cannot be written as a {path.suffix} file")


@contextmanager
def write_atomically(path: Path, replace: bool = False) -> Iterator[Path]:
    """Yield a path of the same name in a temporary directory, and rename it to `path` if the block succeeds.

    Raises InputError if `path` exists before or after the block, unless `replace` is set.
    """
    if not replace:
        check_output_absent(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    with create_temporary_directory(path.parent) as temporary_directory:
        temporary_path = temporary_directory / path.name
        yield temporary_path
        if not replace:
            check_output_absent(path)
        else:
            # Flush the new file to disk before the rename discards the old one.
            with temporary_path.open("rb") as file:
                os.fsync(file.fileno())
        temporary_path.replace(path)


@contextmanager
def create_temporary_directory(parent: Path) -> Iterator[Path]:
    """Yield a hidden directory in `parent`, and remove it afterward. Those of killed processes are removed first."""
    for lock_path in parent.glob(f"{_DIRECTORY_PREFIX}*/{_LOCK_NAME}"):
        with suppress(OSError), lock_path.open("r+b") as lock_file:
            fcntl.flock(lock_file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            shutil.rmtree(lock_path.parent)
    with TemporaryDirectory(prefix=_DIRECTORY_PREFIX, dir=parent, ignore_cleanup_errors=True) as name:
        directory = Path(name)
        # The file gets its final name only once it is locked, so that no other process finds it unlocked.
        with (new_lock_path := directory / f"{_LOCK_NAME}.new").open("wb") as lock_file:
            with suppress(OSError):  # a file system without locks: the directory is then never taken as abandoned
                fcntl.flock(lock_file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                new_lock_path.rename(directory / _LOCK_NAME)
            yield directory
