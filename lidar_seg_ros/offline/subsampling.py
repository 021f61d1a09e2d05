"""Subsampling of a bag's clouds to another sensor's beam layout."""

from pathlib import Path

from lidar_seg_ros.io.scan_source import SourceOptions, StampedCloud
from lidar_seg_ros.offline.bag_rewriting import CloudBuilder, CloudTransform, rewrite_bag
from lidar_seg_ros.preprocessing.subsampler import Subsampler


class _SubsamplingTransform(CloudTransform):
    progress_label = "subsampling"
    skip_warning = "skipped"
    keeps_skipped_clouds = False
    is_output_dense = True

    def __init__(self, subsampler: Subsampler) -> None:
        self._subsampler = subsampler

    def list_output_topics(self, topic: str) -> list[str]:
        return [topic]

    def transform_scan(self, topic: str, scan: StampedCloud) -> CloudBuilder:
        subsampled_cloud, _ = self._subsampler(scan.cloud, scan.up, scan.origin)
        return lambda: [subsampled_cloud]

    def check_result(self, source: Path, written_count: int, input_count: int) -> None:
        self._subsampler.format_summary()  # raises if no point of any scan was kept


def subsample_bag(subsampler: Subsampler, source: Path, output: Path, topics: list[str], compression: str) -> int:
    """Copy a bag with the clouds of `topics` subsampled, and return their count."""
    return rewrite_bag(source, output, topics, _SubsamplingTransform(subsampler), SourceOptions(), compression)
