"""PCL's .pcd format. The header is parsed here because the Python libraries reject or alter many that PCL reads."""

from codecs import BOM_UTF8
from io import BytesIO
from pathlib import Path
from typing import BinaryIO

import numpy as np

from lidar_seg_ros.common.arrays import PointCloud, check_point_count
from lidar_seg_ros.common.errors import InputError
from lidar_seg_ros.io.ascii_points import decode_ascii_points
from lidar_seg_ros.io.point_cloud import MAX_POINT_STEP, get_fields, pack_columns
from lidar_seg_ros.io.scan_header import IDENTITY_VIEWPOINT, ScanHeader

_MAX_HEADER_BYTES = 1 << 20
_MAX_LZF_RATIO = 100  # the format's best case is 88
_PADDING_NAME = "_"
_TYPE_CODES = {"f4", "f8", *(f"{type_letter}{size}" for type_letter in "iu" for size in (1, 2, 4, 8))}

_Entries = dict[str, list[str]]  # a header's keywords and their values


def read_pcd(path: Path) -> tuple[PointCloud, ScanHeader]:
    with path.open("rb") as file:
        entries = _read_entries(file)
        height, width = _parse_shape(entries)
        check_point_count(height * width)
        dtype = _parse_point_dtype(entries)
        header = ScanHeader(viewpoint=_parse_viewpoint(entries))
        data = file.read()
    encoding = "".join(entries["DATA"][:1]).lower()
    if height * width == 0:
        points = np.empty(0, dtype)
    elif encoding == "ascii":
        points = decode_ascii_points(data, dtype)
    elif encoding == "binary":
        # PCL pads the file to a multiple of the page size.
        points = np.frombuffer(data, dtype, min(height * width, len(data) // dtype.itemsize))
    elif encoding == "binary_compressed":
        points = _decode_compressed(data, dtype, height * width)
    else:
        raise InputError(f"expected DATA ascii, binary or binary_compressed, got {encoding[:40]!r}")
    if len(points) != height * width:
        raise InputError(f"the file holds {len(points)} points, but its header declares {height} x {width}")
    columns = {name: points[name] for name in get_fields(points) if not _is_padding(name)}
    return pack_columns(columns).reshape(height, width), header


def write_pcd(cloud: PointCloud, path: Path, header: ScanHeader) -> None:
    points = pack_columns({name: cloud.reshape(-1)[name] for name in get_fields(cloud)})
    dtypes = [dtype for dtype, _ in get_fields(points).values()]
    entries = {
        "VERSION": ["0.7"],
        "FIELDS": ["_".join(name.split()) for name in get_fields(points)],
        "SIZE": [str(dtype.base.itemsize) for dtype in dtypes],
        "TYPE": [dtype.base.kind.upper() for dtype in dtypes],
        "COUNT": [str(dtype.itemsize // dtype.base.itemsize) for dtype in dtypes],
        "WIDTH": [str(cloud.shape[1])],
        "HEIGHT": [str(cloud.shape[0])],
        "VIEWPOINT": [np.format_float_positional(value, trim="-") for value in header.viewpoint],
        "POINTS": [str(cloud.size)],
        "DATA": ["binary"],
    }
    with path.open("wb") as file:
        file.write("".join(f"{keyword} {' '.join(values)}\n" for keyword, values in entries.items()).encode())
        points.tofile(file)


def _read_entries(file: BinaryIO) -> _Entries:
    """Read up to and including the DATA line."""
    entries: _Entries = {}
    while file.tell() < _MAX_HEADER_BYTES and (line := file.readline(_MAX_HEADER_BYTES)):
        words = line.removeprefix(BOM_UTF8).decode(errors="replace").split()
        if words:
            entries[words[0].upper()] = words[1:]
        if "DATA" in entries:
            return entries
    raise InputError("not a PCD file: expected a header that ends with a DATA line")


def _parse_integers(entries: _Entries, keyword: str, default: list[int]) -> list[int]:
    """Return the values of `keyword`, which must be as many as those of `default`."""
    words = entries.get(keyword, list(map(str, default)))
    if len(default) == 1:
        words = words[:1]  # PCL ignores the rest of the line
    if len(words) != len(default) or not all(word.isdecimal() and len(word) < 20 for word in words):
        raise InputError(f"expected {len(default)} non-negative integers after {keyword}, got {' '.join(words)[:80]!r}")
    return list(map(int, words))


def _parse_shape(entries: _Entries) -> tuple[int, int]:
    if "POINTS" not in entries and "WIDTH" not in entries:
        raise InputError("expected a POINTS or WIDTH line in the header")
    (height,) = _parse_integers(entries, "HEIGHT", [1])
    (width,) = _parse_integers(entries, "WIDTH", [0])
    (point_count,) = _parse_integers(entries, "POINTS", [height * width])
    check_point_count(max(point_count, height, width))
    height = height or 1
    width = width or point_count // height
    if height * width != point_count:
        raise InputError(f"expected POINTS to equal HEIGHT x WIDTH, {height} x {width}, got {point_count}")
    return height, width


def _parse_point_dtype(entries: _Entries) -> np.dtype[np.void]:
    """Return the dtype of a stored point. Each padding field gets a unique name."""
    names = entries.get("FIELDS", entries.get("COLUMNS", []))
    sizes = _parse_integers(entries, "SIZE", [4] * len(names))
    counts = _parse_integers(entries, "COUNT", [1] * len(names))
    type_letters = entries.get("TYPE", ["F"] * len(names))
    if len(type_letters) != len(names):
        raise InputError(f"expected {len(names)} values after TYPE, one for each of FIELDS, got {len(type_letters)}")
    if (point_step := sum(size * count for size, count in zip(sizes, counts, strict=True))) > MAX_POINT_STEP:
        raise InputError(f"a point may have {MAX_POINT_STEP} bytes at most, got {point_step}")
    dtypes = {}
    for index, (name, type_letter, size, count) in enumerate(zip(names, type_letters, sizes, counts, strict=True)):
        if count == 0:
            continue
        if (type_code := f"{type_letter[0].lower().replace('b', 'u')}{size}") not in _TYPE_CODES:
            raise InputError(
                f"field {name!r}: expected TYPE F with SIZE 4 or 8, or I or U with SIZE 1, 2, 4 or 8, "
                f"got TYPE {type_letter} with SIZE {size}"
            )
        unique_name = f"{name} {index}" if name == _PADDING_NAME else name
        while unique_name in dtypes:
            unique_name += "_"  # PCL, too, uses the first field of a name
        dtypes[unique_name] = np.dtype((f"<{type_code}", (count,) if count > 1 else ()))
    if all(map(_is_padding, dtypes)):
        raise InputError("expected a FIELDS line with at least one field in the header")
    return np.dtype(list(dtypes.items()))


def _is_padding(name: str) -> bool:
    return name.startswith(f"{_PADDING_NAME} ")


def _parse_viewpoint(entries: _Entries) -> tuple[float, ...]:
    words = entries.get("VIEWPOINT", IDENTITY_VIEWPOINT)
    try:
        x, y, z, qw, qx, qy, qz = np.asarray_chkfinite(words[:7], np.float64).tolist()
    except ValueError as error:
        raise InputError(f"expected 7 finite numbers after VIEWPOINT, got {list(words[:7])}") from error
    return x, y, z, qw, qx, qy, qz


def _decode_compressed(data: bytes, dtype: np.dtype[np.void], point_count: int) -> PointCloud:
    """Decompress two uint32 sizes and an LZF block, which holds one field after the other, without padding."""
    import lzf

    fields = get_fields(np.empty(0, dtype))
    compressed_size = int.from_bytes(data[:4], "little")
    size = int.from_bytes(data[4:8], "little")
    if size != point_count * dtype.itemsize:
        fields = {name: field for name, field in fields.items() if not _is_padding(name)}
    plane_sizes = [point_count * field.itemsize for field, _ in fields.values()]
    message = f"the compressed data is truncated or corrupt: expected {point_count} points"
    if size != sum(plane_sizes) or size > _MAX_LZF_RATIO * len(data):
        raise InputError(message)
    try:
        planes = BytesIO(lzf.decompress(data[8 : 8 + compressed_size], size))
        columns = {
            name: np.frombuffer(planes.read(plane_size), field, point_count)
            for (name, (field, _)), plane_size in zip(fields.items(), plane_sizes, strict=True)
        }
    except (ValueError, RuntimeError) as error:
        raise InputError(message) from error
    return pack_columns(columns)
