"""Readers for beam tables: vendors' calibration files and plain lists of elevations."""

import csv
import json
import math
import re
from contextlib import suppress
from itertools import pairwise
from pathlib import Path
from typing import Any

import pydantic

from lidar_seg_ros.common.config import read_json, read_yaml, validate_content
from lidar_seg_ros.common.errors import InputError, prefix_errors

_MAX_FILE_BYTES = 1 << 20
_MAX_LINE_LENGTH = 1 << 15
_DELIMITERS = "\t;|,"  # the comma is last, since it may be a decimal comma
_OUSTER_KEY = "beam_altitude_angles"
_VELODYNE_KEY = "lasers"


class _VelodyneLaser(pydantic.BaseModel):
    vert_correction: float  # radians


def read_beam_table(path: Path) -> list[float]:
    """Return the elevations in `path`, in degrees and in file order. Raises InputError for an invalid file."""
    if (file_size := path.stat().st_size) > _MAX_FILE_BYTES:
        raise InputError(
            f"beam table {path} is too large: expected at most {_MAX_FILE_BYTES:,} bytes, got {file_size:,}"
        )
    if path.suffix.lower() == ".json":
        return _parse_document(read_json(path, object), path)
    if path.suffix.lower() in (".yaml", ".yml"):
        return _parse_document(read_yaml(path, object), path)
    return _read_text_table(path)


def _parse_document(content: Any, path: Path) -> list[float]:
    if isinstance(content, dict):
        if _VELODYNE_KEY in content:
            lasers = validate_content(content[_VELODYNE_KEY], list[_VelodyneLaser], f"{path}: {_VELODYNE_KEY}")
            return [math.degrees(laser.vert_correction) for laser in lasers]
        # Newer Ouster metadata nests the key.
        section = content.get("beam_intrinsics", content)
        if not isinstance(section, dict) or _OUSTER_KEY not in section:
            raise InputError(
                f"beam table {path} must be a list of degrees, "
                f"or have Ouster's {_OUSTER_KEY} or Velodyne's {_VELODYNE_KEY}"
            )
        content = section[_OUSTER_KEY]
    return validate_content(content, list[float], str(path))


def _read_text_table(path: Path) -> list[float]:
    data = path.read_bytes()
    # Only numbers and the word "elevation" are parsed, so other text may be in any code page.
    text = data.decode(json.detect_encoding(data), errors="replace")
    lines = {
        line_number: line
        for line_number, line in enumerate(text.splitlines(), 1)
        if line.strip(f' "{_DELIMITERS}') and not re.match(r"\s*#(?![,;\t]\w)", line)  # "#" may be a column's header
    }
    with prefix_errors(f"beam table {path}"):
        if "\0" in text or any(len(line) > _MAX_LINE_LENGTH for line in lines.values()):
            raise InputError(f"expected text with lines of at most {_MAX_LINE_LENGTH:,} characters")
        if header := _find_header(lines):
            return _parse_column(lines, *header)
        return _parse_list(lines)


def _find_header(lines: dict[int, str]) -> tuple[int, str, int] | None:
    """Return the line number, delimiter and column of the header Elevation. A title may precede the header row."""
    header = None
    for (line_number, line), (_, next_line) in pairwise(lines.items()):
        if "elevation" not in line.lower():
            continue
        # The header row decides the delimiter, because a comma below it may be a decimal comma.
        delimiter = _find_delimiter(re.sub(r'"[^"]*"|\([^()]*\)|, *(deg|°)', "", line)) or ";"
        column = next((i for i, cell in enumerate(_split_row(line, delimiter)) if "elevation" in cell.lower()), None)
        if column is not None:
            header = line_number, delimiter, column
            with suppress(InputError, IndexError):
                _parse_number(_split_row(next_line, delimiter)[column])
                break
    return header


def _parse_column(lines: dict[int, str], header_line_number: int, delimiter: str, column: int) -> list[float]:
    headers = _split_row(lines[header_line_number], delimiter)
    rows = {number: _split_row(line, delimiter) for number, line in lines.items() if number > header_line_number}
    # Some Hesai files have a checksum after the last row.
    if rows and re.fullmatch("[0-9a-fA-F]{32,}", "".join(rows[max(rows)])):
        rows.popitem()
    elevations = []
    for line_number, row in rows.items():
        with prefix_errors(f"line {line_number}: {headers[column]}"):
            if len(row) > len(headers):
                raise InputError(
                    f"expected {len(headers)} cells as in the header, got {len(row)}: "
                    "use decimal points, or quotes around decimal commas"
                )
            elevations.append(_parse_number(row[column] if column < len(row) else ""))
    return elevations


def _parse_list(lines: dict[int, str]) -> list[float]:
    delimiter = _find_delimiter("".join(lines.values())) or ","
    elevations: list[float] = []
    for line_number, line in lines.items():
        with prefix_errors(f"line {line_number}"):
            cells = [cell for cell in _split_row(line, delimiter) if cell]
            if len(lines) > 1 and len(cells) > 1:
                raise InputError(
                    f"expected one elevation per line, got {line[:40]!r}: "
                    "for several columns or for decimal commas, add a header row with Elevation"
                )
            elevations += map(_parse_number, cells)
    return elevations


def _find_delimiter(text: str) -> str | None:
    return next((delimiter for delimiter in _DELIMITERS if delimiter in text), None)


def _split_row(line: str, delimiter: str) -> list[str]:
    """Return the cells of `line`, without a trailing comment and trailing empty cells."""
    cells = next(
        csv.reader([re.sub(r"(?<=[\d\s])#(?![,;\t]).*", "", line)], delimiter=delimiter, skipinitialspace=True), []
    )
    while cells and not cells[-1].strip():
        cells.pop()
    return [cell.strip() for cell in cells]


def _parse_number(cell: str) -> float:
    """Parse degrees. A comma is a decimal comma, since no elevation reaches 1,000."""
    try:
        return float(cell.replace(",", ".").replace("\N{MINUS SIGN}", "-").rstrip("°\N{REPLACEMENT CHARACTER}"))
    except ValueError as error:
        raise InputError(f"expected an elevation in degrees, got {cell[:40]!r}") from error
