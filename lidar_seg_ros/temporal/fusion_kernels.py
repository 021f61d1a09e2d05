"""The neighbor search and the weighted means of label fusion.

They run in stages over blocks of voxels: a loop over one voxel's few neighbors would mispredict most branches.
"""

from typing import NamedTuple

import numpy as np

from lidar_seg_ros.common.arrays import FloatArray, IntArray, UInt8Array
from lidar_seg_ros.common.jit import get_thread_count, jit_inline, jit_serial, jit_tasks
from lidar_seg_ros.sparse.numba_backend.cpu_features import LANES
from lidar_seg_ros.sparse.numba_backend.simd import (
    approximate_exp,
    find_equal_lane,
    load,
    maximum,
    reduce_max,
    reduce_sum,
    splat,
    store,
)
from lidar_seg_ros.temporal.roles import Role

_BLOCK_SIZE = 64
_MIN_BUCKETS_PER_VOXEL = 8
_MAX_DISTANCE_M = 0.3
_KERNEL_RADIUS_M = 0.1  # of the neighbors' weights
_MAX_GROUND_STEP_M = 0.08  # ground and other voxels that differ more in height are different surfaces
_PADDING_LOGIT = -1e6
_EPSILON = np.float32(1e-20)
_GROUND = Role.GROUND.value
_HASH_X, _HASH_Y = 2_654_435, 40_507  # z has stride 1, so a query reads four cache lines of the table
_CORNER_OFFSETS = np.array([x + y + z for x in (0, _HASH_X) for y in (0, _HASH_Y) for z in (0, 1)])


def _build_distance_table() -> FloatArray:
    """Return the maximum squared distance between two voxels that are fused, indexed by present and past role."""
    distances = np.full((len(Role), len(Role)), _MAX_DISTANCE_M, np.float32)
    movable = slice(Role.OBJECT, None)
    # An object that arrives or leaves must not exchange labels with its surroundings.
    distances[Role.GROUND, movable] = distances[movable, Role.GROUND] = 0
    distances[Role.STRUCTURE, movable] = distances[movable, Role.STRUCTURE] = 0.15
    distances[Role.PERSON, Role.STRUCTURE : Role.PERSON] = 0.15
    distances[Role.NOISE] = distances[:, Role.NOISE] = 0
    return distances**2


_MAX_SQUARED_DISTANCES = _build_distance_table()


class VoxelIndex(NamedTuple):
    """A hash table of the voxels of one scan. A cell holds one voxel; a collision loses the one with less weight."""

    records: FloatArray  # (V, 4) float32: centroid and weight
    roles: UInt8Array  # (V,)
    buckets: IntArray  # uint32 voxel index + 1, or 0
    inverse_cell_size: np.float32


class PresentVoxels(NamedTuple):
    centroids: FloatArray  # (V, 3) float32, in the frame of the past voxels
    roles: UInt8Array  # (V,)
    logits: FloatArray  # flat float32: a row of `class_count` values every `row_stride` elements
    row_stride: int
    class_count: int


class VoxelScores(NamedTuple):
    logits: FloatArray  # (V, classes padded to a multiple of LANES) float32
    labels: UInt8Array  # (V,)
    confidence: FloatArray  # (V,) float32
    weights: FloatArray  # (V,) float32: the number of points, present and past, behind `logits`


@jit_inline
def _hash_cell(x: np.float32, y: np.float32, z: np.float32, inverse_cell_size: np.float32, offset: np.float32) -> int:
    """The hash is linear, so that of an adjacent cell differs by a constant."""
    cell_x = int(np.floor(x * inverse_cell_size + offset))
    cell_y = int(np.floor(y * inverse_cell_size + offset))
    cell_z = int(np.floor(z * inverse_cell_size + offset))
    return cell_x * _HASH_X + cell_y * _HASH_Y + cell_z


@jit_serial
def build_hash_table(
    centroids: FloatArray, weights: FloatArray, inverse_cell_size: np.float32
) -> tuple[FloatArray, IntArray]:
    """Return `records` and `buckets` of a `VoxelIndex`."""
    bucket_count = 1024
    while bucket_count < _MIN_BUCKETS_PER_VOXEL * len(centroids):
        bucket_count *= 2
    buckets = np.zeros(bucket_count, np.uint32)
    records = np.zeros((len(centroids), 4), np.float32)
    for voxel in range(len(centroids)):
        if weights[voxel] > 0:
            x, y, z = centroids[voxel, 0], centroids[voxel, 1], centroids[voxel, 2]
            records[voxel, 0], records[voxel, 1], records[voxel, 2], records[voxel, 3] = x, y, z, weights[voxel]
            bucket = _hash_cell(x, y, z, inverse_cell_size, np.float32(0.5)) & bucket_count - 1
            if buckets[bucket] == 0 or weights[buckets[bucket] - 1] < weights[voxel]:
                buckets[bucket] = voxel + 1
    return records, buckets


@jit_inline
def find_neighbors(
    queries: FloatArray, roles: UInt8Array, index: VoxelIndex, rows: IntArray, neighbors: IntArray, kernels: FloatArray
) -> int:
    """Write the pairs of a query and a compatible voxel in the 2 x 2 x 2 nearest cells, and return their count.

    `rows`, `neighbors` and `kernels` need 8 elements per query. A kernel is a weight that falls with the distance.
    """
    records, past_roles, buckets, inverse_cell_size = index
    candidate_count = np.uint64(0)
    for i in range(len(queries)):
        cell_hash = _hash_cell(queries[i, 0], queries[i, 1], queries[i, 2], inverse_cell_size, np.float32(0))
        for corner in range(8):
            entry = buckets[np.uint64(cell_hash + _CORNER_OFFSETS[corner] & len(buckets) - 1)]
            rows[candidate_count] = i
            neighbors[candidate_count] = entry
            candidate_count += np.uint64(entry > 0)
    pair_count = np.uint64(0)
    for pair in range(candidate_count):
        row, j = rows[pair], np.uint32(neighbors[pair] - 1)
        dx, dy, dz = records[j, 0] - queries[row, 0], records[j, 1] - queries[row, 1], records[j, 2] - queries[row, 2]
        squared_distance = dx * dx + dy * dy + dz * dz
        is_near = squared_distance < _MAX_SQUARED_DISTANCES[roles[row], past_roles[j]]
        is_level = ((roles[row] == _GROUND) == (past_roles[j] == _GROUND)) | (abs(dz) < np.float32(_MAX_GROUND_STEP_M))
        base = np.float32(1) + squared_distance * np.float32(0.25 / _KERNEL_RADIUS_M**2)
        rows[pair_count] = row
        neighbors[pair_count] = j
        kernels[pair_count] = np.float32(1) / (base * base * base * base)  # approximates a Gaussian
        pair_count += np.uint64(is_near & is_level)
    return int(pair_count)


@jit_inline
def _select_label(logits: FloatArray, bonuses: FloatArray, row: int) -> tuple[int, np.float32]:
    """Return the argmax of `logits` + `bonuses` in `row`, and its probability as if it tied with the largest logit."""
    width = logits.shape[1]
    logit_maxima = splat(-np.inf)
    score_maxima = splat(-np.inf)
    for index in range(row * width, (row + 1) * width, LANES):
        logit_maxima = maximum(logit_maxima, load(logits, index))
        score_maxima = maximum(score_maxima, load(logits, index) + load(bonuses, index))
    max_logit = reduce_max(logit_maxima)
    max_score = reduce_max(score_maxima)
    exp_sums = splat(0)
    argmax = 0
    for column in range(width - LANES, -1, -LANES):
        values = load(logits, row * width + column)
        exp_sums = exp_sums + approximate_exp(values - splat(max_logit))
        lane = find_equal_lane(values + load(bonuses, row * width + column), splat(max_score))
        argmax = column + lane if lane < LANES else argmax
    exp_sum = reduce_sum(exp_sums)
    deficit = logits[row, argmax] - max_logit
    tied_sum = exp_sum + np.float32(1) - np.exp(deficit) if deficit < 0 else exp_sum
    return argmax, np.float32(1) / tied_sum


def fuse_voxels(
    present: PresentVoxels, scores: VoxelScores, index: VoxelIndex, past: VoxelScores, bonuses: FloatArray
) -> None:
    """Fill `scores`, whose `weights` hold the present point counts. `bonuses` is the hysteresis of each past label."""
    task_count = get_thread_count()
    pairs = np.empty((task_count, 2, 8 * _BLOCK_SIZE), np.uint32)
    kernels = np.empty((task_count, 8 * _BLOCK_SIZE), np.float32)
    sums = np.empty((task_count, _BLOCK_SIZE, 2), np.float32)
    block_bonuses = np.empty((task_count, _BLOCK_SIZE, scores.logits.shape[1]), np.float32)
    _fuse_blocks(task_count, present, scores, index, past, bonuses, (pairs, kernels, sums, block_bonuses))


@jit_tasks
def _fuse_blocks(
    task: int,
    present: PresentVoxels,
    scores: VoxelScores,
    index: VoxelIndex,
    past: VoxelScores,
    hysteresis: FloatArray,
    buffers: tuple[IntArray, FloatArray, FloatArray, FloatArray],
) -> None:
    queries, roles, present_logits, row_stride, class_count = present
    logits, labels, confidence, weights = scores
    rows, neighbors = buffers[0][task, 0], buffers[0][task, 1]
    kernels, sums, bonuses = buffers[1][task], buffers[2][task], buffers[3][task]
    width = logits.shape[1]
    full_width = class_count // LANES * LANES
    for first in range(task * _BLOCK_SIZE, len(queries), len(buffers[0]) * _BLOCK_SIZE):
        last = min(first + _BLOCK_SIZE, len(queries))
        block = logits[first:last]
        pair_count = find_neighbors(queries[first:last], roles[first:last], index, rows, neighbors, kernels)
        for i in range(len(block)):
            sums[i, 0] = sums[i, 1] = 0  # of the kernels, and of the kernels times the weights
        for pair in range(pair_count):
            sums[rows[pair], 0] += kernels[pair]
            kernels[pair] *= index.records[neighbors[pair], 3]
            sums[rows[pair], 1] += kernels[pair]
        block_weights = weights[first:last]
        for i in range(len(block)):
            total_weight = block_weights[i] + sums[i, 1] / max(sums[i, 0], _EPSILON)
            sums[i, 0] = max(block_weights[i], _EPSILON) / max(total_weight, _EPSILON)  # now the present's fraction
            block_weights[i] = total_weight

        for column in range(0, width, LANES):
            for i in range(len(block)):
                values = splat(np.float32(_PADDING_LOGIT))
                if column < full_width:
                    values = load(present_logits, (first + i) * row_stride + column)
                store(block, i * width + column, splat(sums[i, 0]) * values)
                store(bonuses, i * width + column, splat(np.float32(0)))
        for column in range(full_width, class_count):
            for i in range(len(block)):
                block[i, np.uint64(column)] = sums[i, 0] * present_logits[np.uint64((first + i) * row_stride + column)]
        for pair in range(pair_count):
            row, past_label = rows[pair], past.labels[neighbors[pair]]
            fraction = kernels[pair] / sums[row, 1]
            bonuses[row, np.uint32(past_label - 1)] += hysteresis[past_label] * fraction
            kernels[pair] = fraction * (np.float32(1) - sums[row, 0])
        for column in range(0, width, LANES):
            for pair in range(pair_count):
                offset = rows[pair] * width + column
                term = splat(kernels[pair]) * load(past.logits, neighbors[pair] * width + column)
                store(block, offset, load(block, offset) + term)
        for i in range(len(block)):
            argmax, confidence[first + i] = _select_label(block, bonuses, i)
            labels[first + i] = argmax + 1
