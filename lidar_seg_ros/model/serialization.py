"""The model file: safetensors, with the configuration needed to run the weights in its metadata."""

import json
from dataclasses import dataclass
from pathlib import Path

import safetensors
import safetensors.torch
import torch
from pydantic import Field
from torch import Tensor

from lidar_seg_ros.common.config import StrictModel, expand_user_path, validate_content
from lidar_seg_ros.common.errors import InputError
from lidar_seg_ros.model.classes import PointClass
from lidar_seg_ros.model.migrations import FORMAT_VERSION, Metadata, migrate_model
from lidar_seg_ros.model.network import ArchitectureConfig, UNet
from lidar_seg_ros.preprocessing.features import FEATURE_COUNT
from lidar_seg_ros.preprocessing.preprocessor import PreprocessingConfig

SHIPPED_MODEL = Path(__file__).with_name("default.safetensors")
MAX_BYTES = 2 << 30  # a checkpoint of MinkUNet34 has 0.3 GiB
_METADATA_KEY = "lidar_seg_ros"
_TRAINING_PREFIX = "training."


class ModelConfig(StrictModel, frozen=True):
    format_version: int = FORMAT_VERSION
    architecture: ArchitectureConfig
    preprocessing: PreprocessingConfig
    classes: tuple[PointClass, ...] = Field(min_length=2, max_length=256)  # the first is "unlabeled"

    def build_network(self) -> UNet:
        """Return a randomly initialized network, with an output for each class except "unlabeled"."""
        return UNet(self.architecture, FEATURE_COUNT, len(self.classes) - 1)


@dataclass(frozen=True)
class Model:
    config: ModelConfig
    network: UNet
    training_state: dict[str, Tensor]  # empty unless this is a checkpoint


def save_model(model: Model, path: Path) -> None:
    """Write a model with float16 convolution weights, or a checkpoint without any rounding."""
    tensors = model.network.state_dict()
    if model.training_state:
        tensors |= {_TRAINING_PREFIX + name: tensor for name, tensor in model.training_state.items()}
    else:
        tensors |= {name: tensor.half() for name, tensor in tensors.items() if tensor.ndim == 3}
    metadata = {_METADATA_KEY: model.config.model_dump_json()}
    path.write_bytes(safetensors.torch.save({name: tensor.contiguous() for name, tensor in tensors.items()}, metadata))


def resolve_model_path(name: str | Path | None, base_directory: Path = Path()) -> Path:
    """Return the file of a shipped model's name, or else `name` as a path from `base_directory`.

    A file that is named like a shipped model needs a directory, as in "./default".
    """
    name = str(name or "default")
    if name in list_shipped_models():
        return SHIPPED_MODEL.with_stem(name)
    return base_directory / expand_user_path(name)


def list_shipped_models() -> list[str]:
    return sorted(path.stem for path in SHIPPED_MODEL.parent.glob("*.safetensors"))


def load_model(name: str | Path | None) -> Model:
    """Load a model or checkpoint of any format version; by default the shipped model. Raises InputError."""
    path = resolve_model_path(name)
    if not path.is_file():
        raise InputError(
            f"model file {path} does not exist: expected a file, or one of {', '.join(list_shipped_models())}"
        )
    if (size := path.stat().st_size) > MAX_BYTES:
        raise InputError(f"a model file may have {MAX_BYTES >> 30} GiB, and {path} has {size / 2**30:.1f}")
    metadata, weights, training_state = _read_model_file(path)
    config = validate_content(metadata, ModelConfig, str(path))
    # The meta device allocates nothing, so a corrupt architecture cannot exhaust the memory.
    with torch.device("meta"):
        network = config.build_network()
    if _get_signatures(weights) != _get_signatures(network.state_dict()):
        raise InputError(f"the weights in {path} do not fit the architecture in its metadata")
    if not all(tensor.isfinite().all() for tensor in weights.values()):
        raise InputError(f"the weights in {path} are not all finite")
    network.load_state_dict(weights, assign=True)
    return Model(config, network, training_state)


def _read_model_file(path: Path) -> tuple[Metadata, dict[str, Tensor], dict[str, Tensor]]:
    """Return the metadata, the weights and the training state, in the current format version."""
    weights: dict[str, Tensor] = {}
    training_state: dict[str, Tensor] = {}
    try:
        with safetensors.safe_open(path, "pt") as file:
            metadata = json.loads((file.metadata() or {})[_METADATA_KEY])
            version = metadata["format_version"]
            for name in file.keys():  # noqa: SIM118
                tensor = file.get_tensor(name)
                # Copy out of the memory map, which replacing the file would invalidate under a running node.
                tensor = tensor.float() if tensor.dtype == torch.float16 else tensor.clone()
                is_training_state = name.startswith(_TRAINING_PREFIX)
                (training_state if is_training_state else weights)[name.removeprefix(_TRAINING_PREFIX)] = tensor
        if version in range(1, FORMAT_VERSION + 1):
            migrate_model(metadata, training_state)
            return metadata, weights, training_state
    except (safetensors.SafetensorError, KeyError, TypeError, ValueError, RecursionError) as error:
        raise InputError(f"{path} is not a lidar_seg_ros model file ({error})") from error
    raise InputError(f"{path} has format version {version}, and this release reads up to {FORMAT_VERSION}: upgrade it")


def _get_signatures(tensors: dict[str, Tensor]) -> dict[str, tuple[torch.Size, torch.dtype]]:
    return {name: (tensor.shape, tensor.dtype) for name, tensor in tensors.items()}
