"""A growing hash table of voxels with their centroids and label votes."""

from typing import Any

import numpy as np

from lidar_seg_ros.common.arrays import BoolArray, FloatArray, IntArray, UInt8Array
from lidar_seg_ros.common.errors import InputError
from lidar_seg_ros.common.jit import jit_serial

_CANDIDATE_COUNT = 3  # labels per voxel; a vote for another one is subtracted from the weakest, or replaces it
_MAX_CELL = 2**31 - 2
_MAX_EVIDENCE = 100
_VOXEL_DTYPE = np.dtype(
    [
        ("position", "f8", 3),  # the centroid
        ("cell", "i4", 3),
        ("point_count", "f4"),
        ("votes", "f4", _CANDIDATE_COUNT),  # sums of confidence
        ("hit_count", "i4"),  # of scans
        ("last_scan", "i4"),
        ("labels", "u1", _CANDIDATE_COUNT),
        ("is_movable", "?"),  # movable points get their own voxel, so that removing it leaves the rest of the cell
        ("evidence", "i1"),  # incremented by each scan that hits the voxel
    ],
    align=True,
)


class VoxelStore:
    def __init__(self, voxel_size: float) -> None:
        self._voxel_size = voxel_size
        self._voxels = np.zeros(0, _VOXEL_DTYPE)
        self._count = 0
        self._slots = np.full(1, -1, np.int32)  # open addressing: indices into `_voxels`, or -1

    @property
    def voxels(self) -> Any:
        """A writable (V,) structured view, in the order of insertion. `add_points` invalidates it."""
        return self._voxels[: self._count]

    def add_points(
        self, points: FloatArray, labels: UInt8Array, confidence: FloatArray, movable_mask: BoolArray, scan_index: int
    ) -> None:
        """Add (N, 3) float64 `points`, N >= 1. Raises InputError if a cell coordinate exceeds 32 bits."""
        cells = np.floor(points / self._voxel_size)
        if not (max_cell := abs(cells).max()) <= _MAX_CELL:
            raise InputError(
                f"map coordinates must be within {_MAX_CELL * self._voxel_size:.3g} m of the origin, "
                f"got {max_cell * self._voxel_size:.3g} m"
            )
        self._reserve(self._count + len(points))
        self._count = _add_points(
            self._voxels,
            self._count,
            self._slots,
            cells.astype(np.int32),
            points,
            labels,
            confidence,
            movable_mask,
            scan_index,
        )

    def compute_labels(self) -> tuple[UInt8Array, FloatArray]:
        """Return each voxel's most voted label, and its votes divided by the number of points."""
        voxels = self.voxels
        best = voxels["votes"].argmax(axis=1)[:, None]
        votes = np.take_along_axis(voxels["votes"], best, axis=1)[:, 0]
        return np.take_along_axis(voxels["labels"], best, axis=1)[:, 0], (votes / voxels["point_count"]).clip(0, 1)

    def resolve_shared_cells(self, kept_mask: BoolArray) -> None:
        """Where both voxels of a cell are in the (V,) `kept_mask`, clear the one with fewer points."""
        _resolve_shared_cells(self.voxels, self._slots, kept_mask)

    def _reserve(self, capacity: int) -> None:
        if capacity > len(self._voxels):
            voxels = np.zeros(capacity * 3 // 2, _VOXEL_DTYPE)
            voxels[: self._count] = self.voxels
            self._voxels = voxels
        if 2 * capacity > len(self._slots):
            self._slots = np.full(1 << (2 * capacity).bit_length(), -1, np.int32)
            _fill_slots(self.voxels, self._slots)


@jit_serial
def _find_slot(voxels: Any, slots: IntArray, x: int, y: int, z: int, is_movable: bool) -> int:
    """Return the slot of this voxel, or the empty slot for it."""
    mixed = (x * 73_856_093 + y * 19_349_663 + z * 83_492_791) * 0x1E3779B97F4A7C15
    slot = mixed >> 32 & len(slots) - 1
    while slots[slot] >= 0:
        voxel = voxels[slots[slot]]
        if voxel.cell[0] == x and voxel.cell[1] == y and voxel.cell[2] == z and voxel.is_movable == is_movable:
            break
        slot = slot + 1 & len(slots) - 1
    return slot


@jit_serial
def _fill_slots(voxels: Any, slots: IntArray) -> None:
    for i in range(len(voxels)):
        cell = voxels[i].cell
        slots[_find_slot(voxels, slots, cell[0], cell[1], cell[2], voxels[i].is_movable)] = i


@jit_serial
def _add_points(
    voxels: Any,
    count: int,
    slots: IntArray,
    cells: IntArray,
    points: FloatArray,
    labels: UInt8Array,
    confidence: FloatArray,
    movable_mask: BoolArray,
    scan_index: int,
) -> int:
    """Return the new voxel count."""
    for i in range(len(points)):
        slot = _find_slot(voxels, slots, cells[i, 0], cells[i, 1], cells[i, 2], movable_mask[i])
        if slots[slot] < 0:
            slots[slot] = count
            count += 1
        voxel = voxels[slots[slot]]
        if voxel.point_count == 0 or voxel.last_scan != scan_index:
            voxel.is_movable = movable_mask[i]
            voxel.last_scan = scan_index
            voxel.hit_count += 1
            voxel.evidence = min(voxel.evidence + 1, _MAX_EVIDENCE)
        voxel.point_count += 1
        for axis in range(3):
            voxel.cell[axis] = cells[i, axis]
            voxel.position[axis] += (points[i, axis] - voxel.position[axis]) / voxel.point_count
        candidate = 0
        for k in range(_CANDIDATE_COUNT):
            if voxel.labels[k] == labels[i]:
                candidate = k
                break
            if voxel.votes[k] < voxel.votes[candidate]:
                candidate = k
        if voxel.labels[candidate] == labels[i]:
            voxel.votes[candidate] += confidence[i]
        elif voxel.votes[candidate] > confidence[i]:
            voxel.votes[candidate] -= confidence[i]
        else:
            voxel.labels[candidate] = labels[i]
            voxel.votes[candidate] = confidence[i]
    return count


@jit_serial
def _resolve_shared_cells(voxels: Any, slots: IntArray, kept_mask: BoolArray) -> None:
    for i in range(len(voxels)):
        if kept_mask[i] and voxels[i].is_movable:
            cell = voxels[i].cell
            other = slots[_find_slot(voxels, slots, cell[0], cell[1], cell[2], not voxels[i].is_movable)]
            if other >= 0 and kept_mask[other]:
                kept_mask[i if voxels[i].point_count < voxels[other].point_count else other] = False
