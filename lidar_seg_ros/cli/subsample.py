"""lidar-seg subsample"""

from argparse import Namespace

from lidar_seg_ros.cli.options import reject_options
from lidar_seg_ros.common.errors import InputError
from lidar_seg_ros.datasets import open_dataset
from lidar_seg_ros.io.atomic_write import check_directory_name, check_output_absent
from lidar_seg_ros.io.bag_reader import is_bag
from lidar_seg_ros.offline.conversion import subsample_dataset
from lidar_seg_ros.offline.subsampling import subsample_bag
from lidar_seg_ros.preprocessing.subsampler import Subsampler
from lidar_seg_ros.sensor.layouts import load_layout


def run(arguments: Namespace) -> None:
    source = arguments.input
    output = arguments.output
    check_output_absent(output)
    subsampler = Subsampler(load_layout(arguments.sensor))
    if is_bag(source):
        reject_options(arguments, "a data set", "split")
        scan_count = subsample_bag(subsampler, source, output, arguments.topic, arguments.compression or "keep")
    else:
        reject_options(arguments, "a bag", "topic", "compression")
        if is_bag(output):
            raise InputError(
                f"--output must be a directory for a data set input, got {output}; "
                "`lidar-seg convert` converts a data set to a bag"
            )
        check_directory_name(output)
        dataset = open_dataset(source, arguments.split or "all")
        subsample_dataset(subsampler, dataset, output)
        scan_count = len(dataset)
    print(f"wrote {scan_count} scans to {output}, with {subsampler.format_summary()}")
