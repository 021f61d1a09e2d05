"""Files that hold one scan (.bin, .pcd, .ply, .las, .laz), and SemanticKITTI's .label files."""

from collections.abc import Sequence
from pathlib import Path

from lidar_seg_ros.common.arrays import IntArray, PointCloud
from lidar_seg_ros.common.errors import InputError, prefix_errors
from lidar_seg_ros.io import pcd_file
from lidar_seg_ros.io.bin_file import KITTI_POINT as KITTI_POINT
from lidar_seg_ros.io.bin_file import NUSCENES_POINT as NUSCENES_POINT
from lidar_seg_ros.io.bin_file import read_bin
from lidar_seg_ros.io.las_file import read_las, write_las
from lidar_seg_ros.io.ply_file import read_ply, write_ply
from lidar_seg_ros.io.scan_header import ScanHeader

_READERS = {".pcd": pcd_file.read_pcd, ".ply": read_ply, ".las": read_las, ".laz": read_las}
_WRITERS = {".pcd": pcd_file.write_pcd, ".ply": write_ply, ".las": write_las, ".laz": write_las}
SCAN_SUFFIXES = (".bin", *_READERS)
WRITABLE_SCAN_SUFFIXES = tuple(_WRITERS)


def is_scan_file(path: Path) -> bool:
    return path.suffix.lower() in SCAN_SUFFIXES and not path.is_dir()


def list_scan_files(directory: Path) -> list[Path]:
    return sorted(path for path in directory.glob("[!.]*") if is_scan_file(path))


def resolve_scan_files(path: Path) -> list[Path]:
    """Return the scan file `path`, or the scan files in the directory `path`, which is known not to be a bag."""
    if not path.exists():
        raise InputError(f"{path} does not exist")
    files = list_scan_files(path) if path.is_dir() else [path] * is_scan_file(path)
    if not files:
        raise InputError(
            f"{path} is neither a bag (a rosbag2 directory, .mcap, .db3, .bag) "
            f"nor scans ({', '.join(SCAN_SUFFIXES)}, or a directory of them)"
        )
    return files


def read_scan(path: Path, bin_fields: str | Sequence[str] | None = None) -> PointCloud:
    """Like `read_scan_file`, but return only the cloud."""
    return read_scan_file(path, bin_fields)[0]


def read_scan_file(path: Path, bin_fields: str | Sequence[str] | None = None) -> tuple[PointCloud, ScanHeader]:
    """Return the (height, width) cloud and the header of a scan file, in the format of its suffix.

    `bin_fields`, such as "x,y,z,ring:uint16", is the layout of a .bin file; None detects it.
    Raises InputError if the file is malformed or too large, or if its layout is uncertain.
    """
    with prefix_errors(path):
        if reader := _READERS.get(path.suffix.lower()):
            return reader(path)
        return read_bin(path, bin_fields), ScanHeader()


def write_scan(cloud: PointCloud, path: Path, header: ScanHeader | None = None) -> None:
    """Write every field of `cloud` in the format of the suffix of `path`, with the `header` of the file it came from.

    Raises InputError for an unknown suffix, or a field name that the format cannot store.
    """
    with prefix_errors(path.name):
        if (writer := _WRITERS.get(path.suffix.lower())) is None:
            raise InputError(f"expected one of the suffixes {', '.join(_WRITERS)}, got {path.suffix!r}")
        writer(cloud, path, header or ScanHeader())


def write_label(raw_class_ids: IntArray, path: Path) -> None:
    """Write one little-endian uint32 per point."""
    path.write_bytes(raw_class_ids.astype("<u4").tobytes())
