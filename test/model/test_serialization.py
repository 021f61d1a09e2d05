import json

import pytest
import safetensors.torch
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from lidar_seg_ros import InputError
from lidar_seg_ros.model.serialization import SHIPPED_MODEL, load_model, save_model


def test_round_trip_rounds_only_convolution_weights(tmp_path):
    model = load_model(SHIPPED_MODEL)
    save_model(model, tmp_path / "copy")
    reloaded = load_model(tmp_path / "copy")
    assert SHIPPED_MODEL.stat().st_size <= 10_000_000
    assert reloaded.config == model.config
    expected = {
        name: tensor.half().float() if tensor.ndim == 3 else tensor
        for name, tensor in model.network.state_dict().items()
    }
    torch.testing.assert_close(reloaded.network.state_dict(), expected, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("corrupt_model", "message"),
    [
        (lambda metadata, tensors: metadata.update(format_version=4), "format version 4"),
        (lambda metadata, tensors: metadata.pop("classes"), "classes"),
        (lambda metadata, tensors: metadata["architecture"].update(stem_width=2048), "do not fit"),
        (lambda metadata, tensors: metadata["preprocessing"].update(voxel_size=0), "voxel_size"),
        (lambda metadata, tensors: tensors.pop("head.bias"), "do not fit"),
        (lambda metadata, tensors: tensors["head.bias"].fill_(float("nan")), "not all finite"),
    ],
)
def test_load_model_rejects_corrupt_file(tmp_path, corrupt_model, message):
    model = load_model(SHIPPED_MODEL)
    metadata, tensors = model.config.model_dump(), model.network.state_dict()
    corrupt_model(metadata, tensors)
    safetensors.torch.save_file(tensors, tmp_path / "model", {"lidar_seg_ros": json.dumps(metadata)})
    with pytest.raises(InputError, match=message):
        load_model(tmp_path / "model")


def test_load_model_rejects_other_formats(tmp_path):
    torch.save({"weight": torch.ones(3)}, tmp_path / "pickle")
    safetensors.torch.save_file({"weight": torch.ones(3)}, tmp_path / "foreign")
    (tmp_path / "cut").write_bytes(SHIPPED_MODEL.read_bytes()[:-100])
    for name in ("pickle", "foreign", "cut", "absent"):
        with pytest.raises(InputError, match=name):
            load_model(tmp_path / name)


@settings(max_examples=150)
@given(st.lists(st.tuples(st.floats(0, 1), st.sampled_from(b'0-9e"[{,\xff\0')), min_size=1, max_size=3))
def test_load_model_handles_corrupt_header(tmp_path_factory, changes):
    data = bytearray(SHIPPED_MODEL.read_bytes())
    # Squaring favors the start of the header, where the metadata is.
    header = 8 + int.from_bytes(data[:8], "little")
    for position, value in changes:
        data[int(position**2 * (header - 1))] = value
    (path := tmp_path_factory.getbasetemp() / "corrupt.safetensors").write_bytes(data)
    try:
        model = load_model(path)
    except InputError as error:
        assert path.name in str(error)  # noqa: PT017
    else:
        # A header that still parses must not change any weight.
        expected = load_model(SHIPPED_MODEL).network.state_dict()
        torch.testing.assert_close(model.network.state_dict(), expected, rtol=0, atol=0)
