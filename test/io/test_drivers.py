"""Labeling of the PointCloud2 layouts of real drivers, and of corrupt messages."""

from collections import Counter
from types import SimpleNamespace

import numpy as np
import pytest
from helpers import simulate_scan

from lidar_seg_ros import InputError, Segmenter
from lidar_seg_ros.inference.labeling import CloudLabeler, segment_cloud
from lidar_seg_ros.io.point_cloud import decode_cloud, encode_cloud, get_positions
from lidar_seg_ros.io.ros_types import deserialize_cloud, make_ros2_header, serialize_cloud

# Fields after x, y and z; point_step; point order; coordinate of a missing return (None: omitted);
# map from the beam index (0 is the lowest) to the ring value.
DRIVERS = {
    "velodyne": ("intensity:f4@12 ring:u2@16 time:f4@18", 22, "firings", np.nan, lambda ring: ring),
    "ouster": ("intensity:f4@16 t:u4@20 ring:u2@26 range:u4@32", 48, "beams", np.nan, lambda ring: 4 * (31 - ring)),
    "ouster 2020": ("intensity:f4@16 ring:u1@26 noise:u2@28", 48, "beams", 0, lambda ring: 31 - ring),
    "hesai": ("intensity:f4@12 ring:u2@16 timestamp:f8@18", 26, "flat", 0, lambda ring: 31 - ring),
    "hesai dual": ("intensity:f4@12 ring:u2@16 timestamp:f8@18", 26, "dual return", 0, lambda ring: 31 - ring),
    "robosense": ("intensity:f4@12", 16, "firings", np.nan, None),
    "livox": ("intensity:f4@12 tag:u1@16 line:u1@17 timestamp:f8@18", 26, "flat", 0, None),
    "autoware": ("intensity:u1@12 return_type:u1@13 channel:u2@14", 16, "flat", None, lambda ring: ring),
    "carla": ("CosAngle:f4@12 ObjIdx:u4@16 ObjTag:u4@20", 24, "flat", None, None),
    "gazebo": ("intensity:f4@12 ring:u2@16", 18, "beams", np.inf, lambda ring: ring),
    "coloured": ("rgb:f4@16 label:u4@20", 32, "beams", np.nan, None),
}
REJECTION_CAUSES = (
    "not a PointCloud2",
    "unknown datatype",
    "does not fit",
    "do not make up",
    "needs fields x, y and z",
    "1000 m",
)


@pytest.fixture(scope="module")
def labeler():
    return CloudLabeler(Segmenter(device="cpu", beam_layout="VLP-16"), kept_only=False)


@pytest.mark.parametrize("byte_order", "<>")
@pytest.mark.parametrize("driver", DRIVERS)
def test_labels_are_independent_of_driver_layout(street_cloud, labeler, driver, byte_order):
    extra_fields, point_step, point_order, missing_value, beam_to_ring = DRIVERS[driver]
    index = np.arange(street_cloud.size).reshape(street_cloud.shape)
    index = {
        "beams": index,
        "firings": index.T,
        "flat": index.T.reshape(1, -1),
        "dual return": index.T.repeat(2)[None],
    }[point_order]
    if missing_value is None:
        index = index[:, street_cloud.ravel()["truth"][index[0]] > 0]
    source = street_cloud.ravel()[index]
    names, type_codes, offsets = zip(
        *(field.replace("@", ":").split(":") for field in f"x:f4@0 y:f4@4 z:f4@8 {extra_fields}".split()), strict=True
    )
    cloud = np.zeros(
        index.shape,
        {
            "names": names,
            "formats": [byte_order + type_code for type_code in type_codes],
            "offsets": list(map(int, offsets)),
            "itemsize": point_step,
        },
    )
    for axis in "xyz":
        cloud[axis] = np.where(source["truth"] > 0, source[axis], missing_value or 0)
    if beam_to_ring:
        cloud["ring" if "ring" in names else "channel"] = beam_to_ring(source["ring"])
    actual = labeler(decode_cloud(SimpleNamespace(**encode_cloud(cloud, SimpleNamespace) | {"row_step": 0})))
    expected = labeler(street_cloud)["label"].ravel()[index]
    np.testing.assert_array_equal(actual["label"] == 0, expected == 0)
    assert np.mean(actual["label"] == expected) > 0.99


def label_serialized_cloud(labeler, data):
    """Return the input message and the deserialized output message, as the node would publish it."""
    message = deserialize_cloud(bytes(data))
    labeled_cloud = labeler(decode_cloud(message))
    return message, deserialize_cloud(serialize_cloud(message.header, labeled_cloud, message.is_dense))


def serialize_small_cloud():
    return bytearray(serialize_cloud(make_ros2_header(1, "lidar"), simulate_scan("VLP-16", 20), False))


def assert_output_extends_input(labeler, message, output_message):
    assert (output_message.height, output_message.width) == (message.height, message.width)
    assert output_message.header == message.header
    cloud = decode_cloud(message)
    output_cloud = decode_cloud(output_message)
    assert output_cloud.dtype.names == (*cloud.dtype.names, "label", "confidence", "rgb")
    for name in cloud.dtype.names:
        assert output_cloud[name].tobytes() == cloud[name].tobytes()
    expected = segment_cloud(labeler.segmenter, cloud)
    np.testing.assert_array_equal(output_cloud["label"].ravel(), expected.labels)
    np.testing.assert_array_equal(output_cloud["confidence"].ravel(), expected.confidence)
    assert not expected.labels[~np.isfinite(get_positions(cloud)).all(axis=1)].any()
    assert ((expected.confidence >= 0) & (expected.confidence <= 1)).all()


def test_labeler_accepts_intact_message(labeler):
    message, output_message = label_serialized_cloud(labeler, serialize_small_cloud())
    assert_output_extends_input(labeler, message, output_message)
    assert decode_cloud(output_message)["label"].any()


@pytest.mark.parametrize("size", [0, 3, 20, 100, 1000, -2])
def test_deserialize_cloud_rejects_truncated_message(size):
    with pytest.raises(InputError, match="not a PointCloud2"):
        deserialize_cloud(bytes(serialize_small_cloud()[:size]))


def test_labeler_handles_corrupt_message_without_data_loss(labeler):
    """Each message either raises an InputError that states a known cause, or keeps all its points and fields."""
    rng = np.random.default_rng(0)
    outcome_counts = Counter()
    for _ in range(400):
        data = serialize_small_cloud()
        for offset in rng.integers(0, 191, rng.integers(1, 5)):  # the header, the field table and the first points
            data[offset] = rng.choice([0, 1, 2, 7, 8, 127, 128, 255])
        try:
            message, output_message = label_serialized_cloud(labeler, data)
        except InputError as error:
            outcome_counts[next((cause for cause in REJECTION_CAUSES if cause in str(error)), str(error))] += 1
        else:
            assert_output_extends_input(labeler, message, output_message)
            outcome_counts["labeled"] += 1
    assert outcome_counts.keys() == {"labeled", *REJECTION_CAUSES}, outcome_counts
    assert outcome_counts["labeled"] >= 40, outcome_counts
