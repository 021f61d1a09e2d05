"""The .ply format. It is parsed here because the one library that keeps every type and element is under the GPL."""

import struct
from codecs import BOM_UTF8
from io import BytesIO
from itertools import islice
from pathlib import Path
from typing import Any, BinaryIO, Literal, NamedTuple

import numpy as np

from lidar_seg_ros.common.arrays import PointCloud, check_point_count
from lidar_seg_ros.common.errors import InputError
from lidar_seg_ros.io.ascii_points import decode_ascii_points
from lidar_seg_ros.io.point_cloud import MAX_POINT_STEP, get_colour_columns, get_scalar_columns, pack_columns
from lidar_seg_ros.io.scan_header import PlyExtras, ScanHeader

_ByteOrder = Literal["<", ">"]

_MAX_HEADER_BYTES = 1 << 20
_BYTE_ORDERS: dict[str, _ByteOrder] = {"ascii": "<", "binary_little_endian": "<", "binary_big_endian": ">"}
_TYPE_NAMES = {
    "i1": "char",
    "u1": "uchar",
    "i2": "short",
    "u2": "ushort",
    "i4": "int",
    "u4": "uint",
    "f4": "float",
    "f8": "double",
}
_DTYPES = {
    name: np.dtype(code) for code, short_name in _TYPE_NAMES.items() for name in (short_name, np.dtype(code).name)
}


class _Property(NamedTuple):
    dtype: np.dtype[Any]
    length_dtype: np.dtype[Any] | None  # None unless the property is a list


class _Element(NamedTuple):
    name: str
    row_count: int
    properties: dict[str, _Property]
    declaration: list[bytes]  # its lines of the header


def read_ply(path: Path) -> tuple[PointCloud, ScanHeader]:
    with path.open("rb") as file:
        encoding, comments, elements = _read_header(file)
        vertex = next((element for element in elements if element.name == "vertex" and element.properties), None)
        if vertex is None:
            raise InputError("expected an element named vertex with properties x, y and z")
        check_point_count(vertex.row_count)
        body = BytesIO(file.read())
    byte_order = _BYTE_ORDERS[encoding]
    extra_data = []
    for element in elements:
        try:
            if element is vertex:
                points = _read_vertices(body, vertex, encoding)
            elif encoding == "ascii":
                extra_data += [_encode_row(row.split(), element) for row in _read_lines(body, element)]
            else:
                extra_data.append(_read_binary_rows(body, element, byte_order))
        except InputError:
            raise
        except (ValueError, IndexError, OverflowError, struct.error) as error:
            raise InputError(f"the {element.name} data does not match the header's properties") from error
    declarations = [line for element in elements if element is not vertex for line in element.declaration]
    extras = PlyExtras(b"".join(comments), len(points), byte_order, b"".join(declarations), b"".join(extra_data))
    return points[None], ScanHeader(ply=extras)


def write_ply(cloud: PointCloud, path: Path, header: ScanHeader) -> None:
    columns = {"_".join(name.split()): values for name, values in get_scalar_columns(cloud).items()}
    for name, values in list(columns.items()):
        if values.dtype.kind in "iu" and values.itemsize == 8:
            # PLY has no 64-bit integers, and a double would round nanosecond stamps.
            del columns[name]
            columns[f"{name}_low"] = values.astype(np.uint32)
            columns[f"{name}_high"] = (values >> 32).astype(f"{values.dtype.kind}4")
    columns |= get_colour_columns(cloud)
    # Faces and edges refer to vertices by index, so they are valid only for the whole cloud.
    extras = header.ply if header.ply.vertex_count == cloud.size else PlyExtras(header.ply.comments)
    byte_order = extras.byte_order if extras.data else "<"
    points = pack_columns(columns)
    properties = "".join(f"property {_TYPE_NAMES[values.dtype.str[1:]]} {name}\n" for name, values in columns.items())
    with path.open("wb") as file:
        file.write(b"ply\nformat binary_%s_endian 1.0\n" % (b"little" if byte_order == "<" else b"big"))
        file.write(extras.comments + f"element vertex {cloud.size}\n{properties}".encode())
        file.write(extras.declarations + b"end_header\n")
        points.astype(points.dtype.newbyteorder(byte_order), copy=False).tofile(file)
        file.write(extras.data)


def _read_header(file: BinaryIO) -> tuple[str, list[bytes], list[_Element]]:
    """Return the encoding, the comment lines and the elements."""
    if file.readline(80).removeprefix(BOM_UTF8).strip().lower() != b"ply":
        raise InputError("not a PLY file: expected ply as the first line")
    encoding = None
    comments = []
    elements: list[_Element] = []
    while file.tell() < _MAX_HEADER_BYTES and (line := file.readline(_MAX_HEADER_BYTES)):
        line = line.strip() + b"\n"
        match line.decode(errors="replace").split():
            case ["end_header"] if encoding:
                return encoding, comments, elements
            case ["format", name, _] if name in _BYTE_ORDERS:
                encoding = name
            case ["comment" | "obj_info", *_]:
                comments.append(line)
            case ["element", name, count] if count.isdecimal() and len(count) < 19:
                elements.append(_Element(name, int(count), {}, [line]))
            case ["property", *types, name] if elements and name not in elements[-1].properties:
                elements[-1].properties[name] = _parse_property(name, types)
                elements[-1].declaration.append(line)
            case [_, *_]:
                raise InputError(f"invalid or repeated header line {line.strip()[:80].decode(errors='replace')!r}")
    raise InputError("the file is truncated: expected a header that ends with end_header")


def _parse_property(name: str, types: list[str]) -> _Property:
    match types:
        case [type_name] if type_name in _DTYPES:
            return _Property(_DTYPES[type_name], None)
        case ["list", length_type_name, type_name] if {length_type_name, type_name} <= _DTYPES.keys():
            return _Property(_DTYPES[type_name], _DTYPES[length_type_name])
    raise InputError(f"property {name!r}: expected one of {', '.join(_TYPE_NAMES.values())}, got {' '.join(types)!r}")


def _read_vertices(body: BytesIO, vertex: _Element, encoding: str) -> PointCloud:
    """Return the (N,) points. A list property, as PCL writes for an array field, must have one length."""
    if vertex.row_count == 0:
        return np.empty(0, [(name, dtype) for name, (dtype, _) in vertex.properties.items()])
    if encoding == "ascii":
        lines = _read_lines(body, vertex)
        has_lists = any(length_dtype is not None for _, length_dtype in vertex.properties.values())
        first_row = BytesIO(_encode_row(lines[0].split(), vertex) if has_lists else b"")
        rows = decode_ascii_points(b"".join(lines), _peek_row_dtype(first_row, vertex, "<"))
    else:
        dtype = _peek_row_dtype(body, vertex, _BYTE_ORDERS[encoding])
        rows = np.frombuffer(_read_exactly(body, vertex.row_count * dtype.itemsize, vertex), dtype)
    for name, (_, length_dtype) in vertex.properties.items():
        if length_dtype is not None and np.ptp(rows[f"{name} length"]):
            raise InputError(f"list property {name!r}: expected the same length for every vertex")
    return pack_columns({name: rows[name] for name in vertex.properties})


def _peek_row_dtype(body: BytesIO, element: _Element, byte_order: _ByteOrder) -> np.dtype[np.void]:
    """Return the dtype of the next binary row, in which a field "NAME length" precedes each list."""
    fields: list[tuple[str, np.dtype[Any]]] = []
    for name, (dtype, length_dtype) in element.properties.items():
        if length_dtype is None:
            fields.append((name, dtype))
            continue
        offset = body.tell() + sum(field.itemsize for _, field in fields)
        length = int(np.frombuffer(body.getvalue(), length_dtype.newbyteorder(byte_order), 1, offset)[0])
        if length * dtype.itemsize > MAX_POINT_STEP:
            raise InputError(f"list property {name!r} may have {MAX_POINT_STEP} bytes at most, got {length} values")
        fields += [(f"{name} length", length_dtype), (name, np.dtype((dtype, (length,))))]
    return np.dtype(fields).newbyteorder(byte_order)


def _read_binary_rows(body: BytesIO, element: _Element, byte_order: _ByteOrder) -> bytes:
    chunks = []
    remaining_count = element.row_count if element.properties else 0
    batch_size = 1
    while remaining_count:
        # Most rows have the list lengths of their predecessor, so each run of them is read in growing batches.
        start = body.tell()
        dtype = _peek_row_dtype(body, element, byte_order)
        data = _read_exactly(body, dtype.itemsize, element)
        data += body.read((min(batch_size, remaining_count) - 1) * dtype.itemsize)
        rows = np.frombuffer(data, dtype, len(data) // dtype.itemsize)
        run_length = len(rows)
        for name in dtype.names or ():
            if name.endswith(" length"):
                run_length = min(run_length, int(np.argmax(rows[name] != rows[name][0])) or len(rows))
        chunks.append(data[: run_length * dtype.itemsize])
        body.seek(start + len(chunks[-1]))
        remaining_count -= run_length
        batch_size = 2 * run_length
    return b"".join(chunks)


def _encode_row(words: list[bytes], element: _Element) -> bytes:
    """Convert an ASCII row to little-endian binary."""
    codes = ""
    for dtype, length_dtype in element.properties.values():
        codes += (
            dtype.char
            if length_dtype is None
            else length_dtype.char + dtype.char * min(int(words[len(codes)]), len(words))
        )
    values = [float(word) if code in "fd" else int(float(word)) for code, word in zip(codes, words, strict=True)]
    return struct.pack(f"<{codes}", *values)


def _read_lines(body: BytesIO, element: _Element) -> list[bytes]:
    lines = list(islice(filter(bytes.strip, body), element.row_count))
    if len(lines) < element.row_count:
        raise InputError(f"the file is truncated: expected {element.row_count} {element.name} rows, got {len(lines)}")
    return lines


def _read_exactly(body: BytesIO, size: int, element: _Element) -> bytes:
    if len(data := body.read(size)) < size:
        raise InputError(f"the file is truncated: expected {element.row_count} {element.name} rows")
    return data
