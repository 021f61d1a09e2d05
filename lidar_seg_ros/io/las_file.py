"""The .las format and its compressed form .laz, through laspy."""

import copy
import struct
from pathlib import Path
from typing import Any

import numpy as np

from lidar_seg_ros.common.arrays import FloatArray, PointCloud, check_point_count
from lidar_seg_ros.common.errors import InputError
from lidar_seg_ros.io.point_cloud import (
    get_colour_columns,
    get_intensity,
    get_precise_positions,
    get_scalar_columns,
    normalize_intensity,
    pack_columns,
    select_points,
)
from lidar_seg_ros.io.scan_header import ScanHeader

_RAW_AXES = ("X", "Y", "Z")
_MIN_SCALE_EXPONENT = -4  # coordinates are stored in steps of 0.1 mm, if their extent allows it
_MAX_NAME_BYTES = 32
_CORRUPT_MESSAGE = "the file is truncated, corrupt or not a LAS or LAZ file"
_RECORD_COUNTS = struct.Struct("<24xBB74xI139xI")  # a header's version, VLR count and, since 1.4, EVLR count
_MIN_RECORD_BYTES = 54


def read_las(path: Path) -> tuple[PointCloud, ScanHeader]:
    """Return a (1, N) cloud with float64 x, y and z, and one field for each other dimension."""
    import laspy
    import lazrs

    _check_record_counts(path)
    try:
        with laspy.open(path) as reader:
            header = reader.header
            check_point_count(header.point_count)
            end_offset = header.offset_to_point_data + header.point_count * header.point_format.size
            if not header.are_points_compressed and end_offset > path.stat().st_size:
                raise InputError(f"the file is truncated: its header declares {header.point_count} points")
            las = reader.read()
    except InputError:
        raise
    except (laspy.LaspyException, lazrs.LazrsError, ValueError, struct.error, MemoryError, OverflowError) as error:
        raise InputError(_CORRUPT_MESSAGE) from error
    names = [*"xyz", *(name for name in las.point_format.dimension_names if name not in _RAW_AXES)]
    return pack_columns({name: np.asarray(las[name]) for name in names})[None], ScanHeader(las=las.header)


def write_las(cloud: PointCloud, path: Path, header: ScanHeader) -> None:
    """Write the points with finite coordinates. A field that no standard dimension can hold becomes an extra one."""
    import laspy

    coordinates = np.ascontiguousarray(get_precise_positions(cloud).T, np.float64)  # NumPy is slow along a short axis
    if not (is_finite := np.isfinite(coordinates).all(axis=0)).all():
        cloud, coordinates = select_points(cloud, is_finite), coordinates.compress(is_finite, axis=1)
    if header.las is None:
        colours = {name: values * np.uint16(257) for name, values in get_colour_columns(cloud).items()}
        las_header = _create_header(coordinates, has_colour=bool(colours) or "red" in (cloud.dtype.names or ()))
        defaults = colours | dict.fromkeys(("return_number", "number_of_returns"), np.ones(cloud.size, np.uint8))
    else:
        las_header = copy.deepcopy(header.las)
        # A cloud-optimized file's index holds byte offsets, which are invalid in the new file.
        for records in (las_header.vlrs, las_header.evlrs or []):
            records[:] = [record for record in records if record.user_id != "copc"]
        defaults = {}
    columns = _assign_dimensions(cloud, las_header)
    if "intensity" not in columns and (intensity := get_intensity(cloud)) is not None:
        defaults["intensity"] = np.rint(normalize_intensity(intensity) * 65535).astype(np.uint16)
    las = laspy.LasData(las_header, laspy.ScaleAwarePointRecord.zeros(cloud.size, header=las_header))
    las.x, las.y, las.z = coordinates
    for name, values in (defaults | columns).items() if cloud.size else ():
        las[name] = values
    is_compressed = path.suffix.lower() == ".laz"
    # Headers should be ASCII, but many name their software or site in another encoding, which "ignore" copies.
    with laspy.open(path, "w", header=las_header, do_compress=is_compressed, encoding_errors="ignore") as writer:
        writer.write_points(las.points)
        if las_header.evlrs:
            writer.write_evlrs(laspy.vlrs.vlrlist.VLRList(map(_convert_to_ascii_record, las_header.evlrs)))


def _convert_to_ascii_record(record: Any) -> Any:
    """Drop non-ASCII bytes from the description of an extended record, to which `encoding_errors` does not apply."""
    import laspy

    if isinstance(record.description, str):
        return record
    description = record.description.decode("ascii", "ignore")
    return laspy.VLR(record.user_id, record.record_id, description, record.record_data_bytes())


def _check_record_counts(path: Path) -> None:
    """Reject more records than the file can hold: laspy would create them all, up to billions."""
    with path.open("rb") as file:
        data = file.read(_RECORD_COUNTS.size).ljust(_RECORD_COUNTS.size, b"\0")
    major_version, minor_version, vlr_count, evlr_count = _RECORD_COUNTS.unpack(data)
    record_count = vlr_count + evlr_count * (minor_version >= 4)
    if major_version != 1 or record_count * _MIN_RECORD_BYTES > path.stat().st_size:
        raise InputError(_CORRUPT_MESSAGE)


def _create_header(coordinates: FloatArray, has_colour: bool) -> Any:
    import laspy

    las_header = laspy.LasHeader(version="1.4", point_format=7 if has_colour else 6)
    las_header.global_encoding.wkt = True  # required for these point formats
    if coordinates.size:
        las_header.offsets = np.rint((coordinates.min(axis=1) + coordinates.max(axis=1)) / 2)
    max_distance = abs(coordinates - las_header.offsets[:, None]).max(initial=1)
    las_header.scales = np.full(3, 10.0 ** max(_MIN_SCALE_EXPONENT, np.ceil(np.log10(max_distance / 2e9))))
    return las_header


def _assign_dimensions(cloud: PointCloud, las_header: Any) -> dict[str, Any]:
    """Return the values of each dimension except the coordinates, and add the missing dimensions to `las_header`."""
    import laspy

    # Dimensions of an earlier run, such as `label`, may since have been renamed and replaced by another type.
    dimensions = {dimension.name: dimension for dimension in las_header.point_format.dimensions}
    array_names = [name for name, dimension in dimensions.items() if dimension.num_elements > 1]
    fields = get_scalar_columns(cloud, unsplit_names=array_names)
    columns = {}
    for field_name, values in fields.items():
        if field_name in ("x", "y", "z"):
            continue
        name = field_name
        if name in dimensions and not dimensions[name].is_standard and not _is_storable(values, dimensions[name]):
            las_header.remove_extra_dim(name)
            del dimensions[name]
        if name not in dimensions or name in _RAW_AXES or not _is_storable(values, dimensions[name]):
            while name in dimensions or (name != field_name and name in fields):
                name = f"input_{name}"
            if len(name.encode()) > _MAX_NAME_BYTES:
                raise InputError(f"LAS allows field names of {_MAX_NAME_BYTES} bytes at most, got {name!r}")
            las_header.add_extra_dim(laspy.ExtraBytesParams(name, values.dtype))
        elif dimensions[name].is_standard:
            values = values.astype(dimensions[name].dtype or np.uint8)
        columns[name] = values
    return columns


def _is_storable(values: Any, dimension: Any) -> bool:
    """Return whether the laspy `dimension` holds `values` without loss."""
    if dimension.scales is not None or dimension.offsets is not None:
        return bool(values.dtype == np.float64)  # as it was read
    if not dimension.is_standard:
        return bool(values.dtype == dimension.dtype.base)
    if dimension.dtype is not None and dimension.dtype.kind == "f":
        return bool(values.dtype.kind == "f" and values.itemsize <= dimension.dtype.itemsize)
    return bool(((values >= dimension.min) & (values <= dimension.max) & (values == np.rint(values))).all())
