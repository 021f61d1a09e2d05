"""Patchwork++ with its default parameters, as a script for an interpreter that has `pypatchworkpp` and numpy.

usage: python bench/patchwork.py SCANS.npz HEIGHTS.npy GROUND_MASKS.npz
"""

import sys

import numpy as np
import pypatchworkpp

PASS_COUNT = 3  # its thresholds adapt over consecutive scans, so only the last pass over a scan is scored


def compute_ground_mask(points, sensor_height):
    parameters = pypatchworkpp.Parameters()
    parameters.sensor_height = sensor_height
    estimator = pypatchworkpp.patchworkpp(parameters)
    for _ in range(PASS_COUNT):
        estimator.estimateGround(points)
    ground_mask = np.zeros(len(points), bool)
    ground_mask[estimator.getGroundIndices().ravel()] = True
    return ground_mask


if __name__ == "__main__":
    scans_path, heights_path, output_path = sys.argv[1:]
    np.savez(output_path, *map(compute_ground_mask, np.load(scans_path).values(), np.load(heights_path)))
