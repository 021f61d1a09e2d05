"""Decoding of the vendors' cloud messages: Livox's CustomMsg and point_cloud_transport's CompressedPointCloud2."""

import struct
import zlib
from types import SimpleNamespace
from typing import Any

import numpy as np
import zstandard

from lidar_seg_ros.common.arrays import PointCloud, check_point_count
from lidar_seg_ros.common.errors import InputError
from lidar_seg_ros.io.point_cloud import decode_cloud

_LIVOX_INPUT_FIELDS = {
    "offset_time": "u4",
    "x": "f4",
    "y": "f4",
    "z": "f4",
    "intensity": "u1",  # `reflectivity` in the message
    "tag": "u1",
    "line": "u1",
}
# The fields of the driver's own PointCloud2, but with the time in nanoseconds since the scan's start.
_LIVOX_POINT = np.dtype(
    [*((name, "<f4") for name in ("x", "y", "z", "intensity")), ("offset_time", "<u4"), ("tag", "u1"), ("line", "u1")],
    align=True,
)
_MAX_DECOMPRESSED_SIZE = 1 << 31  # bytes
_READ_SIZE = 1 << 24  # bytes


def parse_livox_message(data: bytes, ros1: bool) -> tuple[int, int, str, PointCloud]:
    """Return the header's sequence number, stamp in nanoseconds and frame, and the (1, N) cloud of a CustomMsg.

    A general deserializer creates an object for each point, which takes longer than the scan's period.
    """
    byte_order = "<" if ros1 or data[1:2] == b"\x01" else ">"
    try:
        # The first 4 bytes are ROS 1's sequence number, or CDR's encapsulation header.
        sequence_number, seconds, nanoseconds, frame_size = struct.unpack_from(f"{byte_order}IiII", data)
        offset = 16 + frame_size
        frame = bytes(data[16:offset]).removesuffix(b"\0").decode()
        offset += 0 if ros1 else -(offset - 4) % 8
        (point_count,) = struct.unpack_from(f"{byte_order}16xI", data, offset)  # after timebase, point_num and ids
    except (struct.error, UnicodeDecodeError) as error:
        raise InputError(f"not a Livox CustomMsg: its {len(data)} bytes do not start with a valid header") from error
    check_point_count(point_count)
    offset += 20
    dtype = np.dtype([(name, byte_order + code) for name, code in _LIVOX_INPUT_FIELDS.items()])
    stride = dtype.itemsize + (not ros1)  # CDR pads each point but the last
    expected_size = offset + (point_count - 1) * stride + dtype.itemsize if point_count else offset
    if not 0 <= len(data) - expected_size < 8:
        raise InputError(f"a Livox CustomMsg of {point_count} points must have {expected_size} bytes, got {len(data)}")
    points = np.ndarray((point_count,), dtype, data, offset, (stride,))
    cloud = np.zeros((1, point_count), _LIVOX_POINT)
    for name in _LIVOX_INPUT_FIELDS:
        cloud[name] = points[name]
    return sequence_number, seconds * 10**9 + nanoseconds, frame, cloud


def decompress_cloud(message: Any) -> PointCloud:
    """Return the (height, width) cloud of a CompressedPointCloud2. Raises InputError unless it is zstd or zlib."""
    check_point_count(message.height * message.width)
    max_size = message.height * max(message.row_step, message.width * message.point_step)
    max_size = min(max_size, _MAX_DECOMPRESSED_SIZE)
    data = bytearray()
    try:
        if not len(message.compressed_data):
            pass
        elif message.format == "zlib":
            # The window size 32 + 15 accepts both the gzip and the zlib header.
            data += zlib.decompressobj(32 + 15).decompress(message.compressed_data, max_size + 1)
        elif message.format == "zstd":
            reader = zstandard.ZstdDecompressor().stream_reader(message.compressed_data)
            while chunk := reader.read(min(max_size + 1 - len(data), _READ_SIZE)):
                data += chunk
        else:
            raise InputError(
                f"the format of a CompressedPointCloud2 must be zstd or zlib, got {message.format!r}: "
                "republish it as raw with point_cloud_transport"
            )
    except (zlib.error, zstandard.ZstdError) as error:
        raise InputError(f"the cloud's compressed_data is not valid {message.format} data") from error
    return decode_cloud(SimpleNamespace(**vars(message), data=data))
