"""The names and directory layouts of the labeled scan files that `segment` writes."""

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from itertools import groupby
from pathlib import Path

from lidar_seg_ros.common.errors import InputError
from lidar_seg_ros.datasets import open_dataset
from lidar_seg_ros.datasets.scan_source import DatasetScanSource, KittiScanSource
from lidar_seg_ros.datasets.semantickitti import SemanticKitti
from lidar_seg_ros.io.atomic_write import write_atomically
from lidar_seg_ros.io.bag_reader import BagReader
from lidar_seg_ros.io.ros_types import FILTERED
from lidar_seg_ros.io.scan_source import BagScanSource, FileScanSource, ScanSource, SourceOptions
from lidar_seg_ros.offline.labeling import LABEL_SUFFIX, ScanLabeler, label_independent_scans, label_sequence

_KITTI_FIELDS = "x,y,z,intensity"


def label_single_scan(labeler: ScanLabeler, source: ScanSource, output: Path) -> None:
    """Label the only scan of `source` into `output`, and write its filtered cloud to `<stem>.filtered.<suffix>`."""
    paths = [output]
    if labeler.filtered:
        paths.append(output.with_suffix(f".{FILTERED}{_get_cloud_suffix(output.suffix)}"))
    with ExitStack() as stack:
        temporary_paths = [stack.enter_context(write_atomically(path)) for path in paths]
        label_independent_scans(labeler, source, lambda _: temporary_paths)


def label_scan_files(labeler: ScanLabeler, source: FileScanSource, output_directory: Path, suffix: str) -> None:
    """Label scan files into the new `output_directory`. Each output has its source's stem and `suffix`."""
    with write_atomically(output_directory) as directory:
        _label_named_scans(labeler, source, source.files, directory, directory / FILTERED, suffix)


def export_bag(
    labeler: ScanLabeler, bag: Path, topics: list[str], options: SourceOptions, output_directory: Path, suffix: str
) -> int:
    """Write the labeled clouds of `topics` as numbered files with a `timestamps.txt`, and return their count.

    If there are several topics, each gets a subdirectory.
    """
    scan_count = 0
    with BagReader(bag) as reader, write_atomically(output_directory) as root:
        selected_topics = reader.resolve_cloud_topics(topics)
        names = [topic.strip("/").replace("/", "_").replace(".", "_") for topic in selected_topics]
        if len(names) > 1 and len(set(names) - {""}) < len(names):
            raise InputError(f"{', '.join(selected_topics)} would have the same directory: export each separately")
        for topic, name in zip(selected_topics, names, strict=True):
            source = BagScanSource(reader, topic, options=options)
            scan_count += _export_topic(labeler, source, root / name if len(names) > 1 else root, suffix)
    return scan_count


def label_dataset(
    labeler: ScanLabeler, root: Path, sequence_names: list[str], options: SourceOptions, output: Path, suffix: str
) -> int:
    """Write `sequences/<name>/predictions/`, SemanticKITTI's submission layout, and return the scan count.

    An empty `sequence_names` selects every sequence, with or without ground truth.
    """
    options.reject_bag_options(f"{root} is a data set")
    sequences = _open_sequences(root, options, labeler.temporal)
    if unknown_names := [name for name in sequence_names if name not in sequences]:
        raise InputError(f"--sequence must be one of {', '.join(sequences)}, got {unknown_names[0]}")
    sequences = {name: sequences[name] for name in sequence_names or sequences}
    with write_atomically(output) as temporary_root:
        for name, (source, files) in sequences.items():
            directory = temporary_root / "sequences" / name
            _label_named_scans(labeler, source, files, directory / "predictions", directory / FILTERED, suffix)
    return sum(len(source) for source, _ in sequences.values())


def _open_sequences(root: Path, options: SourceOptions, temporal: bool) -> dict[str, tuple[ScanSource, list[Path]]]:
    """Return the source and the scan files of each sequence, by name. Only `temporal` reads poses and times."""
    sequences: dict[str, tuple[ScanSource, list[Path]]] = {}
    if sequences_directory := SemanticKitti.find_directory(root):
        options = replace(options, bin_fields=options.bin_fields or _KITTI_FIELDS)
        for directory in sorted(sequences_directory.glob("[!.]*/velodyne")):
            if any(directory.glob("[!.]*.bin")):
                source = KittiScanSource(directory.parent, options) if temporal else FileScanSource(directory, options)
                sequences[directory.parent.name] = source, source.files
        if not sequences:
            raise InputError(f"{root} has no scans: expected {sequences_directory}/*/velodyne/*.bin")
        return sequences
    dataset = open_dataset(root, "all")
    for name, group in groupby(range(len(dataset)), lambda index: dataset.frames[index].sequence):
        if Path(name).name != name or name == "..":
            raise InputError(f"{root}: a sequence name must be a file name, got {name!r}")
        indices = list(group)
        files = [Path(dataset.frames[index].scan) for index in indices]
        sequences[name] = DatasetScanSource(root, dataset, indices, options, temporal), files
    return sequences


def _export_topic(labeler: ScanLabeler, source: BagScanSource, directory: Path, suffix: str) -> int:
    digit_count = max(6, len(str(len(source))))
    stamps_ns = label_sequence(
        labeler,
        source,
        lambda index: _list_paths(labeler, directory, directory / FILTERED, f"{index:0{digit_count}}", suffix),
    )
    (directory / "timestamps.txt").write_text(
        "".join(f"{index:0{digit_count}} {stamp // 10**9}.{stamp % 10**9:09}\n" for index, stamp in stamps_ns.items())
    )
    return len(stamps_ns)


def _label_named_scans(
    labeler: ScanLabeler,
    source: ScanSource,
    files: Sequence[Path],
    directory: Path,
    filtered_directory: Path,
    suffix: str,
) -> None:
    """Label the scans of `source`, and name each output after the corresponding one of `files`."""
    stems = [file.stem.removesuffix(".pcd") for file in files]  # nuScenes' names end in .pcd.bin
    stem_to_file: dict[str, Path] = {}
    for stem, file in zip(stems, files, strict=True):
        if stem_to_file.setdefault(stem, file) != file:
            raise InputError(f"{stem_to_file[stem]} and {file} would have the same output name, {stem}{suffix}")
    label_scans = label_sequence if labeler.temporal else label_independent_scans
    label_scans(
        labeler, source, lambda index: _list_paths(labeler, directory, filtered_directory, stems[index], suffix)
    )


def _list_paths(labeler: ScanLabeler, directory: Path, filtered_directory: Path, stem: str, suffix: str) -> list[Path]:
    filtered_paths = [filtered_directory / (stem + _get_cloud_suffix(suffix))] if labeler.filtered else []
    return [directory / (stem + suffix), *filtered_paths]


def _get_cloud_suffix(suffix: str) -> str:
    """Return the suffix of the filtered cloud that accompanies a file with `suffix`."""
    return ".pcd" if suffix.lower() == LABEL_SUFFIX else suffix
