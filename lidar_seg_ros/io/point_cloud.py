"""Point clouds as structured arrays of shape (height, width), and their conversion to and from PointCloud2.

Messages are accessed only by attribute, so both rclpy's and rosbags' classes work.
"""

from collections.abc import Callable, Container, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lidar_seg_ros.common.arrays import BoolArray, FloatArray, IntArray, PointCloud, UInt8Array, check_point_count
from lidar_seg_ros.common.errors import InputError

_DATATYPE_TO_TYPE_CODE = {
    1: "i1",
    2: "u1",
    3: "i2",
    4: "u2",
    5: "i4",
    6: "u4",
    7: "f4",
    8: "f8",
    9: "i8",
    10: "u8",
    11: "b1",
}
_TYPE_CODE_TO_DATATYPE = {type_code: datatype for datatype, type_code in _DATATYPE_TO_TYPE_CODE.items()}
_LABEL_DTYPE = np.dtype([("label", "u1"), ("confidence", "f4"), ("rgb", "f4")], align=True)
_CHUNK_SIZE = 16384  # points
MAX_POINT_STEP = 65535  # bytes
_MIN_ORGANIZED_ASPECT = 4  # firings per beam; a depth camera's image has a lower ratio, and its rows are not beams
_TIME_FIELDS = ("time", "t", "timestamp", "time_stamp", "offset_time", "gps_time")
_MAX_SWEEP_DURATION_S = 1.5
_INTENSITY_FIELDS = ("intensity", "Intensity", "scalar_intensity", "scalar_Intensity")  # CloudCompare adds the prefix
_COLOUR_FIELDS = ("red", "green", "blue")

Fields = dict[str, tuple[np.dtype[Any], int]]  # name -> dtype and byte offset


def decode_cloud(message: Any) -> PointCloud:
    """Return a (height, width) view of a PointCloud2's points. Raises InputError if the message is inconsistent."""
    height, width = int(message.height), int(message.width)
    point_step = int(message.point_step)
    fields: Fields = {}
    for field in message.fields:
        if field.name in ("", "_"):  # PCL's padding
            continue
        if field.name in fields:
            raise InputError(f"the cloud has two fields named {field.name!r}")
        if field.datatype not in _DATATYPE_TO_TYPE_CODE:
            raise InputError(f"field {field.name!r} has the unknown datatype {field.datatype}")
        dtype = np.dtype((">" if message.is_bigendian else "<") + _DATATYPE_TO_TYPE_CODE[field.datatype])
        if not field.offset + dtype.itemsize * max(field.count, 1) <= point_step <= MAX_POINT_STEP:
            raise InputError(f"field {field.name!r} at offset {field.offset} does not fit point_step {point_step}")
        fields[field.name] = (np.dtype((dtype, field.count)) if field.count > 1 else dtype, field.offset)
    if height * width == 0:
        return np.zeros(
            (height, width), _build_point_dtype(fields, point_step) if fields else [(axis, "f4") for axis in "xyz"]
        )
    if not fields:
        raise InputError("the cloud has no fields")
    data = np.frombuffer(message.data, np.uint8)
    # Drivers leave row_step at 0 or stale, so it is used only if it matches the data size.
    has_row_padding = message.row_step > width * point_step and len(data) == height * message.row_step
    if not has_row_padding and len(data) != height * width * point_step:
        raise InputError(
            f"height {height}, width {width} and point_step {point_step} do not make up the cloud's data: "
            f"expected {height * width * point_step} bytes, got {len(data)} bytes"
        )
    rows = np.ascontiguousarray(data.reshape(height, -1)[:, : width * point_step])
    return rows.view(_build_point_dtype(fields, point_step))


def encode_cloud(cloud: PointCloud, point_field: Callable[..., Any]) -> dict[str, Any]:
    """Return the PointCloud2 attributes except `header` and `is_dense`. `point_field` is the PointField class."""
    height, width = cloud.shape
    fields = get_fields(cloud)
    return {
        "height": height,
        "width": width,
        "fields": [
            point_field(
                name=name,
                offset=offset,
                datatype=_TYPE_CODE_TO_DATATYPE[dtype.base.str[1:]],
                count=dtype.itemsize // dtype.base.itemsize,
            )
            for name, (dtype, offset) in fields.items()
        ],
        "is_bigendian": _get_byte_order(fields) == ">",
        "point_step": cloud.itemsize,
        "row_step": width * cloud.itemsize,
        "data": _get_point_bytes(cloud).reshape(-1),
    }


def get_fields(cloud: PointCloud) -> Fields:
    return {name: (dtype, offset) for name, (dtype, offset, *_) in (cloud.dtype.fields or {}).items()}


def get_positions(cloud: PointCloud) -> FloatArray:
    """Return (N, 3) float32 positions in row-major order. Raises InputError without scalar x, y and z fields."""
    check_point_count(cloud.size)
    fields = get_fields(cloud)
    if not all(axis in fields and not fields[axis][0].shape for axis in "xyz"):
        raise InputError(f"the cloud needs fields x, y and z with count 1, got: {', '.join(fields)}")
    positions = np.empty((cloud.size, 3), np.float32)
    with np.errstate(over="ignore", invalid="ignore"):
        dtype, start = fields["x"]
        # Fast path: nearly all drivers store x, y and z as consecutive float32, which one copy extracts.
        if dtype == np.float32 and [fields[axis] for axis in "yz"] == [(dtype, start + 4), (dtype, start + 8)]:
            positions.view("V12")[:] = _get_point_bytes(cloud)[:, start : start + 12].view("V12")
        else:
            for column, axis in enumerate("xyz"):
                positions[:, column] = cloud[axis].reshape(-1)
    return positions


def get_precise_positions(cloud: PointCloud) -> FloatArray:
    """Like `get_positions`, but return float64 if float32 cannot hold the fields' values, as with UTM coordinates."""
    positions = get_positions(cloud)
    if all(np.can_cast(cloud.dtype[axis], np.float32) for axis in "xyz"):
        return positions
    return np.stack([cloud[axis].reshape(-1) for axis in "xyz"], axis=1).astype(np.float64, copy=False)


def find_ring_field(cloud: PointCloud) -> str | None:
    return _find_scalar_field(cloud, ("ring", "channel"))


def get_rings(cloud: PointCloud) -> IntArray | None:
    """Return the (N,) int32 beam numbers, or None if the cloud does not give them.

    They are the scalar `ring` or `channel` field or else, in an organized cloud, the index along the shorter axis.
    """
    if (name := find_ring_field(cloud)) is not None:
        with np.errstate(invalid="ignore"):
            return cloud[name].astype(np.int32).reshape(-1)
    beam_count = min(cloud.shape)
    firing_count = max(cloud.shape)
    if beam_count < 2 or firing_count < _MIN_ORGANIZED_ASPECT * beam_count:
        return None
    rings = np.arange(beam_count, dtype=np.int32)
    return rings.repeat(firing_count) if len(cloud) == beam_count else np.tile(rings, firing_count)


def get_point_times(cloud: PointCloud) -> FloatArray | None:
    """Return the (N,) float32 seconds since the scan's earliest point, or None without the times of one sweep."""
    if (name := _find_scalar_field(cloud, _TIME_FIELDS)) is None:
        return None
    times = cloud[name].astype(np.float64).reshape(-1)
    is_valid = np.isfinite(times)
    is_float = cloud.dtype[name].kind == "f"
    if times.max(where=is_valid, initial=0) > 1e9 * _MAX_SWEEP_DURATION_S:
        is_valid &= times != 0  # among absolute times, zero marks a point without a return
    times -= times.min(where=is_valid, initial=np.finfo(np.float64).max)
    times[~is_valid] = 0
    duration = times.max(initial=0)
    # Integers are nanoseconds, and floats are seconds, except that Livox stores nanoseconds in a float64.
    unit_s = 1 if is_float and duration < 1e6 else 1e-9
    return (times * unit_s).astype(np.float32) if 0 < duration * unit_s <= _MAX_SWEEP_DURATION_S else None


def get_intensity(cloud: PointCloud) -> FloatArray | None:
    """Return the (N,) float32 intensities, or None without a scalar `intensity` field.

    A uint16 field is divided by 65535, because `normalize_intensity` cannot tell that range from the values.
    """
    if (name := _find_scalar_field(cloud, _INTENSITY_FIELDS)) is None:
        return None
    with np.errstate(over="ignore"):
        intensity = cloud[name].astype(np.float32).reshape(-1)
    return intensity / np.float32(65535) if cloud.dtype[name].type is np.uint16 else intensity


def normalize_intensity(intensity: FloatArray) -> FloatArray:
    """Return (N,) intensities as float32 in 0..1, on a scale that is the same for every scan of a sensor.

    A sensor reports either fractions in 0..1, which are kept, or counts, which are divided by 255 and saturate there.
    """
    values = np.nan_to_num(intensity.astype(np.float32), posinf=0, neginf=0)
    is_fraction = np.count_nonzero((values > 0) & (values < 1)) > np.count_nonzero(values > 1)
    is_fraction |= bool((values == 1).all())  # a constant filler for a sensor without intensity
    return (values if is_fraction else values / np.float32(255)).clip(0, 1)


def get_scalar_columns(cloud: PointCloud, unsplit_names: Container[str] = ()) -> dict[str, NDArray[Any]]:
    """Return the (N,) values of each field. An array field gives NAME_0, NAME_1, ..., unless in `unsplit_names`."""
    points = pack_columns({name: cloud.reshape(-1)[name] for name in get_fields(cloud)})
    columns = {}
    for name, (dtype, _) in get_fields(points).items():
        if not dtype.shape or name in unsplit_names:
            columns[name] = points[name]
            continue
        for index, values in enumerate(points[name].T):
            unique_name = f"{name}_{index}"
            while unique_name in get_fields(points):
                unique_name += "_"
            columns[unique_name] = values
    return columns


def get_colour_columns(cloud: PointCloud) -> dict[str, UInt8Array]:
    """Return (N,) `red`, `green` and `blue` from a packed `rgb` field. Empty without it, or if the cloud has them."""
    name = _find_scalar_field(cloud, ("rgb",))
    if name is None or cloud.dtype[name].itemsize != 4 or _find_scalar_field(cloud, _COLOUR_FIELDS):
        return {}
    packed = cloud[name].reshape(-1).view(f"{cloud.dtype[name].byteorder}u4")
    return {
        colour: (packed >> shift).astype(np.uint8) for colour, shift in zip(_COLOUR_FIELDS, (16, 8, 0), strict=True)
    }


def pack_columns(columns: Mapping[str, NDArray[Any]]) -> PointCloud:
    """Return (N,) little-endian points without padding, from (N,) or (N, count) `columns`. bool becomes uint8."""
    dtype = [
        (name, "u1" if values.dtype == np.bool_ else values.dtype.newbyteorder("<"), values.shape[1:])
        for name, values in columns.items()
    ]
    points = np.empty(len(next(iter(columns.values()))), dtype)
    for start_row in range(0, len(points), _CHUNK_SIZE):
        rows = slice(start_row, start_row + _CHUNK_SIZE)
        for name, values in columns.items():
            points[name][rows] = values[rows]
    return points


def select_points(cloud: PointCloud, selected_mask: BoolArray) -> PointCloud:
    """Return the K points of the (N,) `selected_mask` as a (1, K) cloud."""
    return _get_point_bytes(cloud).compress(selected_mask, axis=0).view(cloud.dtype).reshape(1, -1)


def select_model_inputs(cloud: PointCloud, selected_mask: BoolArray) -> PointCloud:
    """Like `select_points`, but keep only x, y, z, ring and intensity."""
    columns = dict(
        zip("xyz", get_precise_positions(cloud).T, strict=True), ring=get_rings(cloud), intensity=get_intensity(cloud)
    )
    return pack_columns({name: values[selected_mask] for name, values in columns.items() if values is not None})[None]


def append_labels(cloud: PointCloud, labels: UInt8Array, confidence: FloatArray, palette: UInt8Array) -> PointCloud:
    """Return a copy of `cloud` with `label`, `confidence` and `rgb` appended to each point's bytes.

    `labels` and `confidence` are (N,); `palette` is (class_count, 3) RGB. An input field with one of the three names
    is renamed with the prefix `input_`.
    """
    input_fields = get_fields(cloud)
    start = cloud.itemsize + -cloud.itemsize % 4
    label_dtype = _LABEL_DTYPE.newbyteorder(_get_byte_order(input_fields))
    label_fields: Fields = {
        name: (dtype, start + offset) for name, (dtype, offset) in get_fields(np.empty(0, label_dtype)).items()
    }
    fields: Fields = {}
    for name, field in input_fields.items():
        unique_name = name
        while unique_name in label_fields or (unique_name != name and unique_name in input_fields):
            unique_name = f"input_{unique_name}"
        fields[unique_name] = field
    # RViz reads the float's bytes as 0x00RRGGBB.
    colours = (palette.astype(np.uint32) @ np.array([1 << 16, 1 << 8, 1], np.uint32)).view(np.float32)
    data = np.empty((cloud.size, start + label_dtype.itemsize), np.uint8)
    labeled_cloud = data.view(_build_point_dtype(fields | label_fields, data.shape[1])).reshape(-1)
    input_bytes = _get_point_bytes(cloud)
    # Process in chunks, so that all five passes hit the CPU cache.
    for start_row in range(0, cloud.size, _CHUNK_SIZE):
        rows = slice(start_row, start_row + _CHUNK_SIZE)
        data[rows] = 0
        data[rows, : cloud.itemsize].view(f"V{cloud.itemsize}")[:] = input_bytes[rows].view(f"V{cloud.itemsize}")
        chunk = labeled_cloud[rows]
        chunk["label"] = labels[rows]
        chunk["confidence"] = confidence[rows]
        chunk["rgb"] = colours.take(labels[rows])
    return labeled_cloud.reshape(cloud.shape)


def append_fields(cloud: PointCloud, columns: dict[str, IntArray]) -> PointCloud:
    """Return a copy of `cloud` with the (N,) `columns` appended to each point's bytes, padded to a multiple of 4."""
    fields = get_fields(cloud)
    point_step = cloud.itemsize
    for name, values in columns.items():
        fields[name] = (values.dtype, point_step)
        point_step += values.itemsize
    data = np.zeros((cloud.size, point_step + -point_step % 4), np.uint8)
    data[:, : cloud.itemsize] = _get_point_bytes(cloud)
    extended_cloud = data.view(_build_point_dtype(fields, data.shape[1])).reshape(cloud.shape)
    for name, values in columns.items():
        extended_cloud[name] = values.reshape(cloud.shape)
    return extended_cloud


def is_labeled(cloud: PointCloud) -> bool:
    """Return whether `cloud` has the fields of `append_labels`. A third-party `label` field does not count."""
    fields = get_fields(cloud)
    return all(name in fields for name in _LABEL_DTYPE.names or ()) and fields["label"][0] == _LABEL_DTYPE["label"]


def _find_scalar_field(cloud: PointCloud, names: Container[str]) -> str | None:
    return next((name for name, (dtype, _) in get_fields(cloud).items() if name in names and not dtype.shape), None)


def _build_point_dtype(fields: Fields, point_step: int) -> np.dtype[np.void]:
    dtypes, offsets = zip(*fields.values(), strict=True)
    return np.dtype({"names": list(fields), "formats": dtypes, "offsets": offsets, "itemsize": point_step})


def _get_byte_order(fields: Fields) -> Any:
    return ">" if any(dtype.base.byteorder == ">" for dtype, _ in fields.values()) else "<"


def _get_point_bytes(cloud: PointCloud) -> UInt8Array:
    """Return the (N, point_step) bytes. The view as an opaque dtype makes numpy copy the padding too."""
    opaque = np.ascontiguousarray(cloud.view(f"V{cloud.itemsize}"))
    return opaque.reshape(-1).view(np.uint8).reshape(cloud.size, cloud.itemsize)
