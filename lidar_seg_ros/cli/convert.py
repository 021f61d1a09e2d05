"""lidar-seg convert"""

from argparse import Namespace
from pathlib import Path

from lidar_seg_ros.cli.options import get_source_options, reject_options
from lidar_seg_ros.common.errors import InputError
from lidar_seg_ros.datasets import Split, is_dataset, open_dataset
from lidar_seg_ros.datasets.scan_source import (
    DatasetScanSource,
    find_sequence_directory,
    list_sequence_indices,
    open_sequence,
)
from lidar_seg_ros.datasets.semantickitti import VALIDATION_SEQUENCE, SemanticKitti, SequenceSplit
from lidar_seg_ros.io.atomic_write import check_directory_name, check_output_absent, write_atomically
from lidar_seg_ros.io.bag_reader import is_bag
from lidar_seg_ros.offline.conversion import OUTPUT_TOPIC, PoseSource, SequenceConverter, convert_scans_to_bag
from lidar_seg_ros.offline.tracking import has_given_poses

_DATASET_OUTPUT_OPTIONS = ("truth_field", "model", "no_poses", "up", "origin")


def run(arguments: Namespace) -> None:
    path = arguments.input
    if (directory := find_sequence_directory(path)) and any(directory.glob("labels/*.label")):
        raise InputError(f"{directory} has labels: pass the root of its data set, and --sequence {directory.name}")
    if not is_bag(path) and is_dataset(path):
        _convert_dataset_to_bag(arguments)
    elif not is_bag(path) and is_bag(arguments.output):
        _convert_files_to_bag(arguments)
    else:
        _convert_scans_to_dataset(arguments)


def _convert_dataset_to_bag(arguments: Namespace) -> None:
    reject_options(arguments, "reading a bag", "topic")
    reject_options(arguments, "writing a data set", *_DATASET_OUTPUT_OPTIONS)
    check_output_absent(arguments.output)
    split: Split = arguments.split or ("all" if arguments.sequence else "val")
    dataset = open_dataset(arguments.input, split)
    dataset_indices = (
        list_sequence_indices(arguments.input, dataset, arguments.sequence) if arguments.sequence else None
    )
    source = DatasetScanSource(arguments.input, dataset, dataset_indices, get_source_options(arguments))
    indices = range(0, len(source), arguments.every)
    convert_scans_to_bag(source, indices, arguments.output)
    print(
        f"wrote {len(indices)} scans of {arguments.sequence or f'the split {split}'} to {arguments.output}: "
        f"topic {OUTPUT_TOPIC}, ground truth in the field {dataset.truth_field.name}"
    )


def _convert_files_to_bag(arguments: Namespace) -> None:
    reject_options(arguments, "writing a data set", "split", "sequence", *_DATASET_OUTPUT_OPTIONS)
    check_output_absent(arguments.output)
    source = open_sequence(arguments.input, arguments.topic, None, get_source_options(arguments))
    indices = range(0, len(source), arguments.every)
    convert_scans_to_bag(source, indices, arguments.output)
    print(f"wrote {len(indices)} scans to {arguments.output}: topic {OUTPUT_TOPIC}")


def _convert_scans_to_dataset(arguments: Namespace) -> None:
    root: Path = arguments.output
    if is_bag(root):
        raise InputError(f"--output must be a data set directory for a bag input, got {root}")
    check_directory_name(root)
    if arguments.split == "all":
        raise InputError("--split must be train or val for writing a data set, got all")
    if arguments.no_poses:
        reject_options(arguments, "poses, which --no-poses omits", "fixed_frame", "odometry_topic")
    sequence = arguments.sequence or (VALIDATION_SEQUENCE if arguments.split == "val" else "00")
    if sequence != Path(sequence).name or sequence.startswith("."):
        raise InputError(f"--sequence must be a plain name such as 01, got {sequence!r}")
    sequences_directory = SemanticKitti.find_directory(root)
    if sequences_directory and not arguments.sequence:
        raise InputError(f"{root} already exists: choose another output, or add to it with --sequence NAME")
    split: SequenceSplit = arguments.split or ("val" if sequence == VALIDATION_SEQUENCE else "train")

    # The unit of the atomic write is the sequence in an existing data set, and otherwise the whole data set.
    with write_atomically(sequences_directory / sequence if sequences_directory else root) as temporary_path:
        options = get_source_options(arguments)
        source = open_sequence(arguments.input, arguments.topic, None, options, labeled=True)
        converter = SequenceConverter(source, arguments.truth_field, arguments.model)
        indices = range(0, len(source), arguments.every)
        pose_source: PoseSource = "no poses"
        if not arguments.no_poses and has_given_poses(source, options):
            pose_source = "given poses"
        elif not arguments.no_poses and len(indices) > 1:
            pose_source = "poses from odometry"
        sequence_directory = temporary_path if sequences_directory else temporary_path / "sequences" / sequence
        summary = converter.write_sequence(sequence_directory, split, indices, pose_source)
    print(
        f"wrote {summary.scan_count} scans to {root} as sequence {sequence} of the split {split}, "
        f"with {summary.label_description} and {summary.pose_source}"
    )
