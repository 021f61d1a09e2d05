"""lidar-seg segment"""

from argparse import Namespace

from lidar_seg_ros.cli.options import create_segmenter, get_source_options, reject_options
from lidar_seg_ros.common.allocator import retain_freed_memory
from lidar_seg_ros.common.errors import InputError
from lidar_seg_ros.datasets import is_dataset
from lidar_seg_ros.io.atomic_write import check_directory_name, check_output_absent
from lidar_seg_ros.io.bag_metadata import find_storage_format, is_bag
from lidar_seg_ros.io.scan_files import WRITABLE_SCAN_SUFFIXES
from lidar_seg_ros.io.scan_source import FileScanSource, open_scan_source
from lidar_seg_ros.offline.labeling import LABEL_SUFFIX, ScanLabeler, label_bag
from lidar_seg_ros.offline.scan_export import export_bag, label_dataset, label_scan_files, label_single_scan

_FILE_SUFFIXES = (*WRITABLE_SCAN_SUFFIXES, LABEL_SUFFIX)


def run(arguments: Namespace) -> None:
    path = arguments.input
    output = arguments.output
    check_output_absent(output)
    options = get_source_options(arguments)
    is_bag_input = is_bag(path)
    is_dataset_input = not is_bag_input and is_dataset(path)
    file_source = None if is_bag_input or is_dataset_input else FileScanSource(path, options)
    is_file_output = output.suffix.lower() in _FILE_SUFFIXES
    suffix = _select_scan_suffix(arguments, is_bag_input, is_dataset_input)
    _check_options(arguments, is_bag_input, is_dataset_input, suffix)
    retain_freed_memory()
    temporal = is_bag_input if arguments.temporal is None else arguments.temporal
    labeler = ScanLabeler(create_segmenter(arguments), temporal, arguments.kept_only, arguments.filtered)
    if suffix is None:
        compression = arguments.compression or "keep"
        scan_count = label_bag(labeler, path, output, arguments.topic, options, compression, arguments.replace)
    elif is_file_output:
        source = file_source or open_scan_source(path, next(iter(arguments.topic), None), options=options)
        if (scan_count := len(source)) > 1 or len(arguments.topic) > 1:
            raise InputError(
                f"--output {output} holds one scan, and {path} has more: specify a directory and --format {suffix[1:]}"
            )
        label_single_scan(labeler, source, output)
    elif file_source is not None:
        label_scan_files(labeler, file_source, output, suffix)
        scan_count = len(file_source)
    elif is_bag_input:
        scan_count = export_bag(labeler, path, arguments.topic, options, output, suffix)
    else:
        scan_count = label_dataset(labeler, path, arguments.sequence, options, output, suffix)
    labeler.log_warning_summary()
    print(f"wrote {scan_count} labeled scan{'s' * (scan_count != 1)} to {output}")


def _select_scan_suffix(arguments: Namespace, is_bag_input: bool, is_dataset_input: bool) -> str | None:
    """Return the suffix of the scan files to write, or None for a bag. Raises InputError for an unsuitable output."""
    path = arguments.input
    output = arguments.output
    output_suffix: str = output.suffix.lower()
    is_bag_file_output = find_storage_format(output) is not None
    is_file_output = output_suffix in _FILE_SUFFIXES
    if not is_bag_input and (is_bag_file_output or (is_file_output and path.is_dir())):
        expected = "a directory" if path.is_dir() else f"a directory or a {', '.join(_FILE_SUFFIXES)} file"
        hint = "; `lidar-seg convert` converts scans to a bag" if is_bag_file_output else ""
        raise InputError(f"--output must be {expected} for the input {path}, got {output}{hint}")
    if is_file_output or is_bag_file_output:
        if arguments.format not in (None, output_suffix[1:]):
            raise InputError(f"--format {arguments.format} contradicts the suffix of --output {output}")
        return output_suffix if is_file_output else None
    check_directory_name(output)
    if arguments.format:
        return f".{arguments.format}"
    return None if is_bag_input else LABEL_SUFFIX if is_dataset_input else ".pcd"


def _check_options(arguments: Namespace, is_bag_input: bool, is_dataset_input: bool, suffix: str | None) -> None:
    """Raise InputError for an option that would have no effect."""
    if not is_bag_input:
        reject_options(arguments, "a bag", "topic")
    if not is_dataset_input:
        reject_options(arguments, "a data set", "sequence")
    if suffix is not None:
        reject_options(arguments, "a bag output", "replace", "compression")
    if arguments.temporal is False:
        reject_options(arguments, "temporal labeling, which --no-temporal turns off", "fixed_frame", "odometry_topic")
    if not arguments.filtered:
        reject_options(arguments, "the cloud that --filtered writes", "step_height")
    if arguments.kept_only and suffix == LABEL_SUFFIX:
        raise InputError("--kept-only requires a cloud output: a .label file has an entry for every point")
