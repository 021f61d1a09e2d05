"""A cache of asset variants: generating an asset costs far more than transforming it."""

from collections.abc import Callable, Iterator
from functools import cache
from typing import TypeAlias

import numpy as np
from numpy.random import Generator

from lidar_seg_ros.common.arrays import FloatArray

AssetGenerator: TypeAlias = Callable[[Generator], Iterator[FloatArray]]  # yields the primitives of one random asset
_VARIANT_COUNT = 400  # per generator


def sample_assets(generator: AssetGenerator, asset_count: int, rng: Generator) -> list[FloatArray]:
    """Return random variants, each a cached (P, 16) array of primitives that the caller must not modify."""
    return [_build_variant(generator, seed) for seed in rng.integers(_VARIANT_COUNT, size=asset_count).tolist()]


@cache
def _build_variant(generator: AssetGenerator, seed: int) -> FloatArray:
    return np.array(list(generator(np.random.default_rng(seed))))
