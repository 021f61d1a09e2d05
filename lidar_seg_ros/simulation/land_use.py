"""The land uses along a road, which decide its ground and what stands on it."""

from typing import Any, NamedTuple

import numpy as np
from numpy.random import Generator


class LandUse(NamedTuple):
    """Each field is a float, or an (S, 1) array for S road sides. A field without a unit is a probability."""

    curb: Any
    verge: Any
    parking_bays: Any
    sidewalk: Any
    sidewalk_width_m: Any  # the maximum, beyond the narrowest sidewalk
    paved_yard: Any
    driveway: Any
    slope_std: Any  # of the yards, in meters per meter
    building: Any
    max_setback_m: Any  # of a building, behind the sidewalk
    min_frontage_fraction: Any  # the building's length over the lot's
    lot_boundary: Any  # a fence or hedge for each lot
    continuous_barrier: Any  # one wall, fence, hedge or guard rail along the whole side
    parked_cars: Any
    street_trees: Any
    shrubs: Any  # the maximum occupancy of the row behind the sidewalk


_PROBABILITIES = {
    # city center
    LandUse(0.9, 0.1, 0.35, 1, 4.5, 0.9, 0.2, 0.02, 0.9, 2.5, 0.95, 0.1, 0.08, 0.6, 0.4, 0.15): 0.22,
    # residential
    LandUse(0.88, 0.2, 0.25, 0.9, 1.6, 0.2, 0.6, 0.04, 0.85, 8, 0.55, 0.88, 0.05, 0.6, 0.25, 0.9): 0.36,
    # commercial areas and parks
    LandUse(0.95, 0.45, 0.12, 0.85, 3, 0.35, 0.15, 0.05, 0.45, 22, 0.8, 0.35, 0.3, 0.25, 0.55, 0.6): 0.28,
    # rural
    LandUse(0.1, 0.8, 0.02, 0.2, 1.2, 0.03, 0.03, 0.08, 0.04, 30, 0.5, 0.06, 0.3, 0.04, 0.3, 0.9): 0.14,
}
_MIXED_USE_PROBABILITY = 0.3  # that a side's land use is independent of the town's


def sample_land_use(side_count: int, rng: Generator) -> LandUse:
    """Return the land uses of `side_count` road sides, as fields of shape (side_count, 1)."""
    indices = rng.choice(len(_PROBABILITIES), side_count, p=list(_PROBABILITIES.values()))
    indices[rng.random(side_count) > _MIXED_USE_PROBABILITY] = indices[0]
    return LandUse(*np.array(list(_PROBABILITIES))[indices].T[:, :, None])
