from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from lidar_seg_ros import InputError
from lidar_seg_ros.io.point_cloud import (
    append_labels,
    decode_cloud,
    encode_cloud,
    get_intensity,
    get_point_times,
    get_positions,
    get_precise_positions,
    get_rings,
    is_labeled,
    normalize_intensity,
    pack_columns,
    select_points,
)

PALETTE = np.array([[0, 0, 0], [255, 128, 1]], np.uint8)


def make_message(cloud, **changes):
    return SimpleNamespace(**encode_cloud(cloud, SimpleNamespace) | changes)


def append_constant_labels(cloud):
    return append_labels(cloud, np.ones(cloud.size, np.uint8), np.full(cloud.size, 0.5, np.float32), PALETTE)


@st.composite
def sample_cloud(draw):
    """Fields in any order, of any type, unaligned and padded, over random bytes."""
    byte_order = draw(st.sampled_from("<>"))
    size = 0
    formats = []
    offsets = []
    names = draw(st.permutations(["x", "y", "z", "intensity", "ring"]))
    for _ in names:
        formats.append(np.dtype(byte_order + draw(st.sampled_from(["i1", "u1", "i2", "u2", "i4", "u4", "f4", "f8"]))))
        offsets.append(size + draw(st.integers(0, 3)))
        size = offsets[-1] + formats[-1].itemsize
    dtype = np.dtype(
        {"names": names, "formats": formats, "offsets": offsets, "itemsize": size + draw(st.integers(0, 5))}
    )
    shape = draw(st.integers(1, 4)), draw(st.integers(0, 6))
    return np.frombuffer(np.random.default_rng(size).bytes(shape[0] * shape[1] * dtype.itemsize), dtype).reshape(shape)


@given(sample_cloud())
def test_append_labels_preserves_input_layout(cloud):
    input_message = make_message(cloud)
    output_message = make_message(append_constant_labels(decode_cloud(input_message)))
    assert (output_message.height, output_message.width, output_message.fields[:5]) == (
        input_message.height,
        input_message.width,
        input_message.fields,
    )
    assert (
        len(output_message.data)
        == output_message.height * output_message.row_step
        == cloud.size * output_message.point_step
    )
    np.testing.assert_array_equal(
        output_message.data.reshape(-1, output_message.point_step)[:, : cloud.itemsize].reshape(-1), input_message.data
    )
    labeled_cloud = decode_cloud(output_message)
    assert is_labeled(labeled_cloud)
    assert (labeled_cloud["confidence"] == 0.5).all()
    np.testing.assert_array_equal(get_positions(labeled_cloud), get_positions(cloud))


def test_append_labels_packs_rgb_for_rviz(street_cloud):
    message = make_message(append_constant_labels(street_cloud))
    (rgb,) = (field for field in message.fields if field.name == "rgb")
    assert rgb.datatype == 7
    assert message.data[rgb.offset : rgb.offset + 4].tolist() == [1, 128, 255, 0]


def test_append_labels_renames_conflicting_field():
    cloud = np.full((1, 2), 9, [(name, "f4") for name in ("x", "y", "z", "label", "input_label")])
    labeled_cloud = append_constant_labels(cloud)
    assert not is_labeled(cloud)
    assert labeled_cloud.dtype.names[3:6] == ("input_input_label", "input_label", "label")
    assert (labeled_cloud["input_input_label"] == 9).all()


def test_decode_cloud_accepts_zero_or_padded_row_step(street_cloud):
    unpadded_message = make_message(street_cloud)
    padded_data = np.pad(unpadded_message.data.reshape(unpadded_message.height, -1), ((0, 0), (0, 6))).reshape(-1)
    for message in (
        make_message(street_cloud, row_step=0),
        make_message(street_cloud, row_step=unpadded_message.row_step + 6, data=padded_data),
    ):
        assert decode_cloud(message).tobytes() == street_cloud.tobytes()


def test_select_points_returns_masked_points(street_cloud):
    selected_cloud = select_points(street_cloud, get_rings(street_cloud) == 3)
    assert selected_cloud.tobytes() == street_cloud[3].tobytes()


def test_get_rings_accepts_channel_field():
    assert get_rings(np.full((1, 2), 7, [("channel", "u2")])).tolist() == [7, 7]


def test_get_rings_returns_none_without_ring_field():
    assert get_rings(np.zeros((1, 2), [("x", "f4")])) is None


def make_field(name="x", offset=0, datatype=7, count=1):
    return SimpleNamespace(name=name, offset=offset, datatype=datatype, count=count)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"data": b"123"}, "3 bytes"),
        ({"width": 2**32 - 1, "height": 2**32 - 1}, "do not make"),
        ({"point_step": 0}, "does not fit"),
        ({"fields": []}, "no fields"),
        ({"fields": [make_field(), make_field()]}, "two fields"),
        ({"fields": [make_field(datatype=42)]}, "datatype 42"),
        ({"fields": [make_field(offset=14)]}, "does not fit"),
        ({"fields": [make_field(count=2**32 - 1)]}, "does not fit"),
        ({"fields": [make_field(), make_field("y", 4)]}, "needs fields x, y and z"),
    ],
)
def test_decode_cloud_reports_cause_of_malformed_message(street_cloud, changes, message):
    with pytest.raises(InputError, match=message):
        get_positions(decode_cloud(make_message(street_cloud, **changes)))


@pytest.mark.parametrize(
    ("shape", "expected"), [((2, 8), [0] * 8 + [1] * 8), ((8, 2), [0, 1] * 8), ((1, 16), None), ((480, 640), None)]
)
def test_get_rings_uses_short_axis_of_organized_scan(shape, expected):
    np.testing.assert_array_equal(get_rings(np.zeros(shape, [("x", "f4")])), expected)


@pytest.mark.parametrize(("field_type", "expected"), [("f4", "f4"), (">f8", "f8"), ("i4", "f8")])
def test_get_precise_positions_loses_no_digits(field_type, expected):
    cloud = np.full((1, 2), 2**24 + 1, [(axis, field_type) for axis in "xyz"])
    np.testing.assert_array_equal(get_precise_positions(cloud), np.full((2, 3), 2**24 + 1, expected), strict=True)


@pytest.mark.parametrize(
    ("name", "values"),
    [
        ("time", np.float32([-0.1, -0.05, 0])),
        ("t", np.uint32([0, 5e7, 1e8])),
        ("offset_time", np.uint32([0, 5e7, 1e8])),
        ("timestamp", 1.7e9 + np.array([0, 0.05, 0.1])),
        ("timestamp", 1.7e18 + np.array([0, 5e7, 1e8])),
    ],
)
def test_get_point_times_returns_seconds_since_first_point(name, values):
    np.testing.assert_allclose(get_point_times(pack_columns({name: values})[None]), [0, 0.05, 0.1], atol=1e-6)


def test_get_point_times_ignores_points_without_time():
    cloud = pack_columns({"timestamp": np.array([0, np.nan, 1.7e9, 1.7e9 + 0.125])})[None]
    assert get_point_times(cloud).tolist() == [0, 0, 0, 0.125]


@pytest.mark.parametrize(("name", "values"), [("x", [0, 0.1]), ("time", [0.0, 0.0]), ("gps_time", [10.0, 500.0])])
def test_get_point_times_returns_none_without_sweep_times(name, values):
    assert get_point_times(pack_columns({name: np.array(values)})[None]) is None


@pytest.mark.parametrize("max_value", [1, 100, 255, 256, 7060, np.inf])
def test_normalize_intensity_is_independent_of_maximum(max_value):
    assert normalize_intensity(np.array([1, 0, max_value]))[0] == pytest.approx(1 / 255)
    assert normalize_intensity(np.array([100, 0, max_value]))[0] == pytest.approx(100 / 255)
    assert normalize_intensity(np.array([0.25, 0.5, max_value]))[0] == 0.25


def test_normalize_intensity_returns_unit_range():
    assert normalize_intensity(np.array([-5, np.nan, 51, 7060])).tolist() == pytest.approx([0, 0, 0.2, 1])


@pytest.mark.parametrize("max_value", [200, 65535])
def test_get_intensity_scales_uint16_by_its_type(max_value):
    cloud = pack_columns({"intensity": np.uint16([100, max_value])})[None]
    assert normalize_intensity(get_intensity(cloud))[0] == pytest.approx(100 / 65535)
