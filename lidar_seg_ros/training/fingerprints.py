"""Digests of a run's inputs, which tell whether a checkpoint belongs to the run. They do not depend on paths."""

import hashlib
from collections.abc import Sequence
from pathlib import Path

from lidar_seg_ros.datasets import Dataset
from lidar_seg_ros.model.serialization import Model

_MAX_HASHED_SCANS = 128  # for each data set; reading all of SemanticKITTI would take minutes


def compute_data_fingerprint(datasets: Sequence[Dataset]) -> str:
    """Hash the name and size of every scan file, and the files of evenly spaced scans."""
    digest = hashlib.sha256()
    for dataset in datasets:
        stride = -(-len(dataset) // _MAX_HASHED_SCANS)
        for index, paths in enumerate(dataset.frames):
            scan_path = Path(paths.scan)
            digest.update(f"{paths.sequence}/{scan_path.name} {scan_path.stat().st_size}\n".encode(errors="replace"))
            if index % stride == 0:
                digest.update(scan_path.read_bytes())
                digest.update(Path(paths.labels).read_bytes())
    return digest.hexdigest()


def compute_model_fingerprint(model: Model | None) -> str:
    digest = hashlib.sha256()
    for tensor in model.network.state_dict().values() if model else ():
        digest.update(tensor.numpy().tobytes())
    return digest.hexdigest()
