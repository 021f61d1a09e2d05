"""The accuracy that the int8 kernels of this CPU cost: common6 mIoU against float32, on the data sets under DIR."""

import argparse
from pathlib import Path

import numpy as np

from bench.accuracy import EVALUATION_SPLITS
from bench.timing import describe_machine, print_table
from lidar_seg_ros import Segmenter
from lidar_seg_ros.evaluation.evaluator import EvaluationData, evaluate_segmenter
from lidar_seg_ros.model.class_set import ClassSet
from lidar_seg_ros.sparse.numba_backend.backend import NumbaBackend


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, metavar="DIR")
    parser.add_argument("--model")
    arguments = parser.parse_args()
    segmenters = [Segmenter(arguments.model, NumbaBackend(exact)) for exact in (True, False)]
    rows = []
    for name, split in EVALUATION_SPLITS.items():
        data = EvaluationData.from_dataset(arguments.data / name, split)
        mious = [evaluate_segmenter(segmenter, data, ClassSet("common6")).miou for segmenter in segmenters]
        rows.append([name, *mious, *np.diff(mious)])
    print(describe_machine())
    print_table(rows, ["data set", "float32", "int8", "difference"], floatfmt=".2f")


if __name__ == "__main__":
    main()
