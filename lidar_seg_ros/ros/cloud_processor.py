"""The per-cloud work of a configured node: decode, segment, publish and collect scans for adaptation."""

import gc
import logging
import math
import threading
import time
from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import numba
import numpy as np
import torch
from numpy.lib.recfunctions import unstructured_to_structured

from lidar_seg_ros.common.allocator import retain_freed_memory
from lidar_seg_ros.common.errors import InputError, prefix_errors
from lidar_seg_ros.inference.class_roles import build_filter_mask
from lidar_seg_ros.inference.derived_clouds import to_autoware_cloud, to_filtered_cloud, to_static_cloud
from lidar_seg_ros.inference.labeling import CloudLabeler
from lidar_seg_ros.inference.result import Segmentation
from lidar_seg_ros.inference.segmenter import Segmenter
from lidar_seg_ros.io.ros_types import FILTERED, LABELED, CloudMessage, decode_cloud_message, get_cached_typestore
from lidar_seg_ros.io.scan_source import StampedCloud
from lidar_seg_ros.io.transforms import get_stamp_ns
from lidar_seg_ros.model.serialization import Model, load_model
from lidar_seg_ros.preprocessing.preprocessor import make_warm_up_scan
from lidar_seg_ros.preprocessing.scan_info import ScanInfo
from lidar_seg_ros.ros.adaptation import BackgroundAdaptation
from lidar_seg_ros.ros.parameters import Parameters
from lidar_seg_ros.ros.publishers import OutputPublishers
from lidar_seg_ros.ros.subscription import ReceivedCloud
from lidar_seg_ros.ros.topics import AUTOWARE, STATIC
from lidar_seg_ros.ros.transform_listener import TRANSFORM_PARAMETERS, TransformListener
from lidar_seg_ros.temporal.sequence_segmenter import SequenceSegmenter
from lidar_seg_ros.temporal.stream import segment_stamped_cloud

logger = logging.getLogger(__name__)

_STAGE_NAMES = ("waiting", "decoding", "segmenting", "publishing")  # prefixes of diagnostic keys
_SCAN_INFO_INTERVAL_S = 2.0
_SEGMENTER_PARAMETERS = ("min_range", "ego_box", "step_height", "temporal")  # of the constructors


class SegmentedCloud(NamedTuple):
    message: CloudMessage
    result: Segmentation
    transform_warnings: list[str]
    stage_boundaries: list[float]  # time.monotonic(), from the arrival to the end of segmentation
    # The settings under which it was segmented, since a parameter can change before it is published.
    labeler: CloudLabeler
    filter_classes: Sequence[str]


class CloudProcessor:
    """`segment_cloud` and `publish_cloud` each have a thread. The executor thread calls all other methods."""

    def __init__(self, parameters: Parameters) -> None:
        # Only the worker thread may start OpenMP threads: with more threads than cores, they sleep between kernels.
        numba.set_num_threads(1)
        torch.set_num_threads(1)
        with prefix_errors("parameter model"):
            self._source_model = load_model(parameters.model)
        self.classes = self._source_model.config.classes
        self._parameters = parameters
        self._lock = threading.RLock()
        self._sequence: SequenceSegmenter
        self._labeler: CloudLabeler
        self._adaptation: BackgroundAdaptation | None = None
        self._adaptation_outcome = "off"
        self._scan_info_values: dict[str, str] = {}
        self._scan_info_time = -math.inf
        self._sequence_values: dict[str, str] = {}
        self._check_filter_classes(parameters)
        self._restore_source_model(parameters)
        _warm_up_process()

    def apply_parameters(self, parameters: Parameters) -> None:
        """Apply `parameters` atomically. Raise InputError and keep the current values if one is invalid."""
        self._check_filter_classes(parameters)
        with self._lock:
            if parameters.differs_from(self._parameters, "beam_layout", "adapt"):
                self._restore_source_model(parameters)
            elif parameters.differs_from(self._parameters, *_SEGMENTER_PARAMETERS):
                self._set_model(self._sequence.segmenter.model, parameters)
            elif parameters.differs_from(self._parameters, "up", "origin", *TRANSFORM_PARAMETERS):
                self._sequence.reset()
            self._parameters = parameters
            self._labeler.kept_only = parameters.kept_only

    def reset_adaptation(self) -> None:
        self._restore_source_model(self._parameters)

    def close(self) -> None:
        self._stop_adaptation("off")

    def segment_cloud(self, received: ReceivedCloud, listener: TransformListener) -> SegmentedCloud:
        """Raises InputError for a malformed cloud."""
        with self._lock:
            stage_boundaries = [received.receive_time, time.monotonic()]
            message = decode_cloud_message(received.data, received.message_type)
            scan, transform_warnings = self._stamp_cloud(message, received.receive_time, listener)
            stage_boundaries.append(time.monotonic())
            result = segment_stamped_cloud(self._sequence, scan)
            stage_boundaries.append(time.monotonic())
            self._labeler.log_warnings(result)
            for warning in transform_warnings:
                logger.warning(warning)
            self._sequence_values = self._sequence.get_diagnostic_values()
            if self._adaptation:
                try:
                    self._adaptation.collect_scan(scan, result)
                except OSError as error:
                    self._abort_adaptation(error)
            return SegmentedCloud(
                message, result, transform_warnings, stage_boundaries, self._labeler, self._parameters.filter_classes
            )

    def publish_cloud(self, segmented: SegmentedCloud, publishers: OutputPublishers) -> dict[str, float]:
        """Publish the outputs, and return each stage's duration in milliseconds."""
        (header, cloud, is_dense), result, _, stage_boundaries, labeler, filter_classes = segmented
        # The obstacles come first, because the robot waits for them.
        publishers.publish_cloud(FILTERED, header, partial(to_filtered_cloud, cloud, result, filter_classes))
        publishers.publish_cloud(LABELED, header, partial(labeler.apply_result, cloud, result), is_dense)
        publishers.publish_cloud(STATIC, header, partial(to_static_cloud, cloud, result))
        publishers.publish_cloud(AUTOWARE, header, partial(to_autoware_cloud, cloud, result, self.classes))
        now = time.monotonic()

        if result.ground is not None:
            publishers.publish_legend(header.frame_id)
        if now - self._scan_info_time > _SCAN_INFO_INTERVAL_S:
            self._scan_info_values = ScanInfo(cloud, ground=result.ground).get_diagnostic_values()
            self._scan_info_time = now
        return dict(zip(_STAGE_NAMES, (np.diff([*stage_boundaries, now]) * 1000).tolist(), strict=True))

    def poll_adaptation(self) -> None:
        """Switch to the adapted model if its training has finished."""
        if self._adaptation is None:  # avoids waiting for the lock while a cloud is processed
            return
        with self._lock:
            try:
                if self._adaptation and (model := self._adaptation.poll_model()):
                    self._set_model(model, self._parameters)
                    self._stop_adaptation("done")
                    logger.info("switched to the adapted model")
            except (InputError, OSError) as error:
                self._abort_adaptation(error)

    def get_diagnostic_values(self) -> dict[str, str]:
        backend = self._labeler.segmenter.backend
        adaptation = self._adaptation  # the worker thread may reset the attribute
        return {
            **self._scan_info_values,
            **self._sequence_values,
            "backend": f"{backend.name} on {backend.device}",
            "adaptation": adaptation.progress if adaptation else self._adaptation_outcome,
        }

    def _stamp_cloud(
        self, message: CloudMessage, receive_time: float, listener: TransformListener
    ) -> tuple[StampedCloud, list[str]]:
        """Return the cloud with its mounting and pose, and the listener's warnings. Parameters precede TF."""
        parameters = self._parameters
        frame = message.header.frame_id
        stamp_ns = get_stamp_ns(message.header)
        transforms, warnings = listener.find_scan_transforms(frame, stamp_ns, parameters)
        scan = StampedCloud(
            name=frame,
            time_ns=round(receive_time * 1e9),
            frame=frame,
            cloud=message.cloud,
            pose=transforms.pose,
            up=transforms.up if parameters.up is None else np.array(parameters.up),
            origin=transforms.origin if parameters.origin is None else np.array(parameters.origin),
            stamp_ns=stamp_ns or None,
        )
        return scan, warnings

    def _check_filter_classes(self, parameters: Parameters) -> None:
        with prefix_errors("parameter filter_classes"):
            build_filter_mask(parameters.filter_classes, self.classes)

    def _restore_source_model(self, parameters: Parameters) -> None:
        """Discard any adapted model, and restart adaptation if `parameters.adapt` is set."""
        with self._lock:
            self._set_model(self._source_model, parameters)
            self._stop_adaptation("off")
            if parameters.adapt:
                try:
                    self._adaptation = BackgroundAdaptation(self._source_model, parameters.min_range)
                except OSError as error:
                    self._abort_adaptation(error)

    def _set_model(self, model: Model, parameters: Parameters) -> None:
        segmenter = Segmenter(
            model,
            parameters.backend,
            parameters.device,
            parameters.beam_layout,
            min_range=parameters.min_range,
            ego_box=parameters.ego_box,
            step_height=parameters.step_height,
        )
        sequence = SequenceSegmenter(segmenter, parameters.temporal)
        sequence.warm_up()
        self._sequence = sequence
        self._sequence_values = sequence.get_diagnostic_values()
        self._labeler = CloudLabeler(segmenter, parameters.kept_only)

    def _abort_adaptation(self, error: Exception) -> None:
        self._stop_adaptation(f"failed: {error}")
        logger.warning("adaptation failed, continuing with the current model: %s", error)

    def _stop_adaptation(self, outcome: str) -> None:
        if self._adaptation:
            self._adaptation.close()
        self._adaptation_outcome = outcome
        self._adaptation = None


def _warm_up_process() -> None:
    """Run the one-time initialization outside the segmenter that would otherwise delay the first scans."""
    retain_freed_memory()
    get_cached_typestore(False)
    _, points, ring = make_warm_up_scan()
    cloud = unstructured_to_structured(np.column_stack([points, ring]), dtype=None, names=["x", "y", "z", "ring"])
    ScanInfo(cloud).get_diagnostic_values()
    ScanInfo(cloud[["x", "y", "z"]]).get_diagnostic_values()
    # A full garbage collection over torch's objects takes longer than a scan period, so exclude them.
    gc.unfreeze()
    gc.collect()
    gc.freeze()
