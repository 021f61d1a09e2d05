import pytest
import torch

from lidar_seg_ros.model.network import ArchitectureConfig
from lidar_seg_ros.model.serialization import Model, load_model, save_model


@pytest.fixture
def small_model(tmp_path):
    """The path of a model with few layers and random weights, because Triton's interpreter is slow."""
    torch.manual_seed(0)
    architecture = ArchitectureConfig(stem_width=16, down_widths=[16], down_blocks=[1], up_widths=[16], up_blocks=[0])
    config = load_model(None).config.model_copy(update={"architecture": architecture})
    save_model(Model(config, config.build_network(), {}), tmp_path / "small.safetensors")
    return tmp_path / "small.safetensors"
