"""Kernel maps, derived from the octree that Morton order implies, without hashing or searching.

All neighbors of a voxel's children lie in the 4 x 4 x 4 patch around them, whose occupancy fits in one 64-bit
word. Each level is therefore computed from its parent level, at a cost proportional to the number of occupied
neighbors (typically 7 to 11 of 27).
"""

from itertools import product
from typing import Any, NamedTuple

import numpy as np
from numba.extending import intrinsic

from lidar_seg_ros.common.arrays import IntArray
from lidar_seg_ros.common.errors import InputError
from lidar_seg_ros.common.jit import get_chunk_bounds, get_thread_count, jit_inline, jit_serial, jit_tasks
from lidar_seg_ros.sparse.backend import ConvSpec, ConvType
from lidar_seg_ros.sparse.numba_backend.cpu_features import BLOCK_ROWS

# A pair is packed into 32 bits: 24 for the source row and 8 for the target row within its tile.
MAX_VOXELS = 1 << 24
_MAX_TILE_ROWS = 255
_SOURCE_MULTIPLIER = np.uint64(256)
_ONE = np.uint64(1)
_WINDOW_ROWS = 256  # a tile's rows, rounded up to whole 64-bit masks

_OFFSETS = np.array(list(product((-1, 0, 1), repeat=3)))
_OCTANTS = np.array(list(product((0, 1), repeat=3)))
# [offset, child octant] -> the offset from the child's parent to the neighbor's parent, and the neighbor's octant
_PARENT_OFFSET = ((((_OFFSETS[:, None] + _OCTANTS) >> 1) + 1) @ [9, 3, 1]).astype(np.uint8)
_NEIGHBOR_OCTANT = (((_OFFSETS[:, None] + _OCTANTS) & 1) @ [4, 2, 1]).astype(np.uint8)
# In patch >> _OCTANT_SHIFT[child octant], bit _OFFSET_BIT[offset] is the occupancy of the child's neighbor.
_OCTANT_SHIFT = (_OCTANTS @ [16, 4, 1]).astype(np.uint64)
_OFFSET_BIT = (_OFFSETS + 1) @ [16, 4, 1]
_WINDOW_MASK = (_ONE << _OFFSET_BIT.astype(np.uint64)).sum()
# [a neighbor's offset, its child mask] -> the bits that its children set in the patch
_PATCH_CELLS = 2 * _OFFSETS[:, None] + _OCTANTS + 1
_IS_IN_PATCH = ((_PATCH_CELLS >= 0) & (_PATCH_CELLS < 4)).all(axis=2)
_CELL_BITS = _IS_IN_PATCH.astype(np.uint64) << (_PATCH_CELLS @ [16, 4, 1] % 64).astype(np.uint64)
_PATCH_BITS = _CELL_BITS @ (np.arange(256) >> np.arange(8)[:, None] & 1).astype(np.uint64)


class KernelMap(NamedTuple):
    """The (source row, target row) pairs of one convolution, in one list per tile of target rows and kernel offset.

    Each list is padded to a multiple of BLOCK_ROWS with pairs whose target is the row after the tile.
    """

    rows: IntArray  # uint32 pairs: source row * 256 + target row within its tile
    bounds: IntArray  # [tile, offset] -> (start, stop) of that list in `rows`
    tile_partition: IntArray  # thread t processes range(tile_partition[t], tile_partition[t + 1])
    tile_rows: int
    source_rows: int
    target_rows: int


class _OctreeLevel(NamedTuple):
    """The links between the voxels of one level and their parents in the next coarser level."""

    parents: IntArray  # [child] -> parent index
    octants: IntArray  # [child] -> octant within its parent
    children: IntArray  # [parent, octant] -> child index
    child_masks: IntArray  # [parent] -> one bit per occupied octant


class KernelMapCache(dict[ConvSpec, KernelMap]):
    """The kernel maps of a network with `levels` levels. Submanifold maps are built eagerly, the others on demand."""

    def __init__(self, keys: IntArray, levels: int) -> None:
        if len(keys) > MAX_VOXELS:
            raise InputError(f"a kernel map holds at most {MAX_VOXELS:,} voxels, got {len(keys):,}")
        self._thread_count = get_thread_count()
        self._octree: list[_OctreeLevel] = []
        while len(self._octree) < levels or len(keys) > 1:
            keys, octree_level = _build_octree_level(keys)
            self._octree.append(octree_level)
        # The root's only neighbor is the root, at the center offset 13.
        neighbors: IntArray = np.zeros((1, 27), np.uint32)
        patches = _PATCH_BITS[13, self._octree[-1].child_masks]
        for level, octree_level in reversed(list(enumerate(self._octree))):
            child_masks = self._octree[level - 1].child_masks if level else octree_level.child_masks[:0]
            kernel_map, neighbors, patches = _build_child_map(
                octree_level, neighbors, patches, child_masks, self._thread_count
            )
            self[ConvSpec(ConvType.SUBMANIFOLD, level)] = kernel_map

    def __missing__(self, spec: ConvSpec) -> KernelMap:
        parents, octants, children, _ = self._octree[spec.level]
        indices: IntArray = np.arange(len(parents), dtype=np.uint32)
        if spec.conv_type is ConvType.DOWN:
            arguments = indices, parents, octants, 8, len(indices)
        elif spec.conv_type is ConvType.UP:
            arguments = parents, indices, octants, 8, len(children)
        else:
            arguments = indices, indices, np.zeros_like(octants), 1, len(indices)
        self[spec] = _build_kernel_map(*arguments, self._thread_count)
        return self[spec]


def _define_popcount(context: Any, word: Any) -> Any:
    return word(word), lambda _context, builder, _signature, values: builder.ctpop(values[0])


_popcount: Any = intrinsic(_define_popcount)


def _build_octree_level(keys: IntArray) -> tuple[IntArray, _OctreeLevel]:
    """Return the parent keys of ascending `keys`, and the links between the two levels."""
    parent_keys = np.empty_like(keys)
    parents = np.empty(len(keys), np.uint32)
    octants = np.empty(len(keys), np.uint8)
    children = np.empty((len(keys), 8), np.uint32)
    child_masks = np.empty(len(keys), np.uint8)
    parent_count = _link_parents(keys, parent_keys, parents, octants, children, child_masks)
    octree_level = _OctreeLevel(parents, octants, children[:parent_count], child_masks[:parent_count])
    return parent_keys[:parent_count], octree_level


@jit_serial
def _link_parents(
    keys: IntArray,
    parent_keys: IntArray,
    parents: IntArray,
    octants: IntArray,
    children: IntArray,
    child_masks: IntArray,
) -> np.uint32:
    parent_count = np.uint32(0)
    previous_key = -1
    child_mask = 0
    for i in range(len(keys)):
        parent_key = keys[i] >> 3
        octant = np.uint8(keys[i] & 7)
        parent_count += np.uint32(parent_key != previous_key)
        child_mask = child_mask * (parent_key == previous_key) | 1 << octant
        parent = np.uint32(parent_count - 1)
        previous_key = parent_key
        parent_keys[parent] = parent_key
        child_masks[parent] = child_mask
        children[parent, octant] = i
        parents[i] = parent
        octants[i] = octant
    return parent_count


def _compute_tile_rows(row_count: int, thread_count: int) -> int:
    """Return the largest tile size that gives every thread equally many tiles. Large tiles need the least padding."""
    tile_count = thread_count * -(-row_count // (thread_count * _MAX_TILE_ROWS))
    return max(-(-row_count // tile_count), 32)


def _allocate_kernel_map(
    pair_counts: IntArray, offset_count: int, tile_rows: int, source_rows: int, target_rows: int, thread_count: int
) -> KernelMap:
    """Allocate pair_counts[tile] pairs plus padding per tile, and balance the pairs across the threads."""
    bounds = np.empty((len(pair_counts), offset_count, 2), np.int64)
    tile_partition = np.zeros(thread_count + 1, np.int64)
    capacity = _partition_tiles(pair_counts, bounds, tile_partition)
    return KernelMap(np.empty(capacity, np.uint32), bounds, tile_partition, tile_rows, source_rows, target_rows)


@jit_serial
def _partition_tiles(pair_counts: IntArray, bounds: IntArray, tile_partition: IntArray) -> int:
    """Write the start of each tile's pairs to `bounds`, fill `tile_partition`, and return the total capacity."""
    padding = bounds.shape[1] * BLOCK_ROWS
    capacity = 0
    for tile in range(len(bounds)):
        bounds[tile, 0, 0] = capacity
        capacity += pair_counts[tile] + padding
    thread_count = len(tile_partition) - 1
    for tile in range(len(bounds)):
        midpoint = bounds[tile, 0, 0] + (pair_counts[tile] + padding) // 2
        for thread in range(midpoint * thread_count // capacity, thread_count):
            tile_partition[thread + 1] = tile + 1
    return capacity


@jit_inline
def _extract_bit_mask(words: IntArray, start: int, bit: int) -> np.uint64:
    """Return a mask whose bit i is bit `bit` of words[start + i]. Iterating over it mispredicts only one branch."""
    mask = np.uint64(0)
    chunk = words[start:]
    for i in range(64):
        mask |= (chunk[i] >> np.uint64(bit) & _ONE) << np.uint64(i)
    return mask


@jit_inline
def _finish_pair_list(pairs: IntArray, bounds: IntArray, offset: int, stop: np.uint64, tile_rows: int) -> None:
    """End the list of `offset` at `stop`, pad its last block, and start the next list after the padding."""
    start = bounds[offset, 0]
    bounds[offset, 1] = stop
    for i in range(BLOCK_ROWS):
        pairs[stop + np.uint64(i)] = tile_rows
    if offset + 1 < len(bounds):
        bounds[offset + 1, 0] = start + -((start - np.int64(stop)) // BLOCK_ROWS) * BLOCK_ROWS


def _build_child_map(
    level: _OctreeLevel, parent_neighbors: IntArray, parent_patches: IntArray, child_masks: IntArray, thread_count: int
) -> tuple[KernelMap, IntArray, IntArray]:
    """Build the 3x3x3 map of the voxels of `level` from their parents' (P, 27) neighbors and (P,) patches.

    Also returns the voxels' neighbors and patches, which are empty if the voxels' `child_masks` are empty.
    """
    parents, octants, children, _ = level
    voxel_count = len(parents)
    tile_rows = _compute_tile_rows(voxel_count, thread_count)
    pair_counts = np.empty(-(-voxel_count // tile_rows), np.int64)
    thread_count = min(thread_count, len(pair_counts))
    windows = np.zeros((len(pair_counts), _WINDOW_ROWS), np.uint64)
    _find_windows(thread_count, thread_count, parents, octants, parent_patches, tile_rows, windows, pair_counts)
    kernel_map = _allocate_kernel_map(pair_counts, 27, tile_rows, voxel_count, voxel_count, thread_count)
    neighbors = np.empty((len(child_masks), 27), np.uint32)
    patches = np.zeros(len(child_masks), np.uint64)
    links = parents, octants, children.ravel(), parent_neighbors.ravel(), child_masks
    _list_neighbors(thread_count, kernel_map[:4], links, windows, neighbors, patches)
    return kernel_map, neighbors, patches


@jit_tasks
def _find_windows(
    thread: int,
    thread_count: int,
    parents: IntArray,
    octants: IntArray,
    parent_patches: IntArray,
    tile_rows: int,
    windows: IntArray,
    pair_counts: IntArray,
) -> None:
    """Write the occupancy bits of each voxel's 3 x 3 x 3 window, and each tile's number of set bits."""
    start_tile, stop_tile = get_chunk_bounds(len(pair_counts), thread, thread_count)
    for tile in range(start_tile, stop_tile):
        start_row = np.uint64(tile * tile_rows)
        pair_count = np.uint64(0)
        tile_windows = windows[tile]
        for i in range(np.uint64(min(tile_rows, len(parents) - tile * tile_rows))):
            patch = parent_patches[parents[start_row + i]]
            tile_windows[i] = patch >> _OCTANT_SHIFT[octants[start_row + i]] & _WINDOW_MASK
            pair_count += _popcount(tile_windows[i])
        pair_counts[tile] = pair_count


@jit_tasks
def _list_neighbors(
    thread: int, tiles: Any, links: Any, windows: IntArray, neighbors: IntArray, patches: IntArray
) -> None:
    pairs, bounds, tile_partition, tile_rows = tiles
    parents, octants, children, parent_neighbors, child_masks = links
    for tile in range(tile_partition[thread], tile_partition[thread + 1]):
        start_row = np.uint64(tile * tile_rows)
        for offset in range(27):
            stop = start = np.uint64(bounds[tile, offset, 0])
            parent_offsets = _PARENT_OFFSET[offset]
            neighbor_octants = _NEIGHBOR_OCTANT[offset]
            for chunk_start in range(0, tile_rows, 64):
                mask = _extract_bit_mask(windows[tile], chunk_start, _OFFSET_BIT[offset])
                while mask:
                    target = np.uint64(chunk_start) + _popcount(~mask & (mask - _ONE))
                    octant = octants[start_row + target]
                    parent = parent_neighbors[np.uint64(parents[start_row + target] * 27 + parent_offsets[octant])]
                    neighbor = children[np.uint64(parent * 8 + neighbor_octants[octant])]
                    pairs[stop] = neighbor * _SOURCE_MULTIPLIER + target
                    mask = mask & (mask - _ONE)
                    stop = stop + _ONE
            _finish_pair_list(pairs, bounds[tile], offset, stop, tile_rows)
            if len(child_masks):
                patch_bits = _PATCH_BITS[offset]
                for pair_index in range(start, stop):
                    source_row = pairs[pair_index] // _SOURCE_MULTIPLIER
                    target_row = start_row + pairs[pair_index] % _SOURCE_MULTIPLIER
                    neighbors[target_row, offset] = source_row
                    patches[target_row] |= patch_bits[child_masks[source_row]]


def _build_kernel_map(
    sources: IntArray, targets: IntArray, offsets: IntArray, offset_count: int, source_rows: int, thread_count: int
) -> KernelMap:
    """Build a map from (source, target, offset) triples that are sorted by target and include every target."""
    target_rows = int(targets[-1]) + 1
    tile_rows = _compute_tile_rows(target_rows, thread_count)
    starts = targets.searchsorted(np.arange(0, target_rows + tile_rows, tile_rows, dtype=np.uint32))
    thread_count = min(thread_count, len(starts) - 1)
    pair_counts = starts[1:] - starts[:-1]
    kernel_map = _allocate_kernel_map(pair_counts, offset_count, tile_rows, source_rows, target_rows, thread_count)
    offset_bits = np.empty((thread_count, offset_count * tile_rows + 64), np.uint64)
    _list_triples(thread_count, kernel_map[:4], (sources, targets, offsets), starts, offset_bits)
    return kernel_map


@jit_tasks
def _list_triples(thread: int, tiles: Any, triples: Any, starts: IntArray, scratch: IntArray) -> None:
    pairs, bounds, tile_partition, tile_rows = tiles
    sources, targets, offsets = triples
    offset_bits = scratch[thread]
    for tile in range(tile_partition[thread], tile_partition[thread + 1]):
        start = np.uint64(starts[tile])
        pair_count = starts[tile + 1] - starts[tile]
        for i in range(np.uint64(pair_count)):
            offset_bits[i] = _ONE << offsets[start + i]
        for i in range(np.uint64(pair_count), np.uint64(pair_count + 64)):
            offset_bits[i] = 0
        for offset in range(bounds.shape[1]):
            stop = np.uint64(bounds[tile, offset, 0])
            for chunk_start in range(0, pair_count, 64):
                mask = _extract_bit_mask(offset_bits, chunk_start, offset)
                while mask:
                    i = start + np.uint64(chunk_start) + _popcount(~mask & (mask - _ONE))
                    pairs[stop] = sources[i] * 256 + targets[i] - tile * tile_rows
                    mask = mask & (mask - _ONE)
                    stop = stop + _ONE
            _finish_pair_list(pairs, bounds[tile], offset, stop, tile_rows)
