"""The pipeline from points to labels, shared by the node, the commands and the scorer."""

from pathlib import Path

import numpy as np
from numpy.typing import ArrayLike

from lidar_seg_ros.common.arrays import FloatArray, UInt8Array, check_point_count
from lidar_seg_ros.common.errors import InputError
from lidar_seg_ros.common.fork import register_fork_handler
from lidar_seg_ros.common.timing import StageTimer
from lidar_seg_ros.inference.host_pipeline import HostPipeline
from lidar_seg_ros.inference.obstacles import DEFAULT_STEP_HEIGHT_M, MAX_STEP_HEIGHT_M, ObstacleFilter
from lidar_seg_ros.inference.pipeline import Pipeline
from lidar_seg_ros.inference.precompilation import start_precompilation
from lidar_seg_ros.inference.prediction import predict_scan
from lidar_seg_ros.inference.result import Segmentation
from lidar_seg_ros.model.network import FusedNetwork
from lidar_seg_ros.model.serialization import Model, load_model
from lidar_seg_ros.preprocessing.beam_matching import match_beams
from lidar_seg_ros.preprocessing.ground import GroundPlane
from lidar_seg_ros.preprocessing.preprocessor import PreprocessedScan, Preprocessor, make_warm_up_scan
from lidar_seg_ros.sensor.beams import find_beams
from lidar_seg_ros.sensor.layouts import LayoutSpec
from lidar_seg_ros.sparse.backend import Backend
from lidar_seg_ros.sparse.factory import create_backend
from lidar_seg_ros.sparse.numba_backend.backend import NumbaBackend


class Segmenter:
    """Assigns a class to every point of a LiDAR scan.

    Args:
        model: a model file or the name of a shipped model; by default "default".
        backend: "auto", "numba", "triton", "spconv" or a back end instance.
        device: "auto", "cpu", "cuda" or "cuda:N". A back end instance has its own.
        beam_layout: the target of beam matching, as a sensor name, a table file or elevations in degrees;
            "none"; or "auto", which decimates only scans that are denser than the model's training scans.
        min_range: meters; closer returns get no label. By default the model's.
        ego_box: (xmin, ymin, zmin, xmax, ymax, zmax) of the robot's body, in meters in the cloud's frame. Points
            inside get no label and are never obstacles.
        step_height: meters; a point with a ground label that is higher above the ground is an obstacle.
    """

    def __init__(
        self,
        model: str | Path | Model | None = None,
        backend: str | Backend = "auto",
        device: str = "auto",
        beam_layout: LayoutSpec | None = "auto",
        min_range: float | None = None,
        ego_box: ArrayLike | None = None,
        step_height: float = DEFAULT_STEP_HEIGHT_M,
    ) -> None:
        if not (isinstance(step_height, int | float | np.floating) and 0 < step_height <= MAX_STEP_HEIGHT_M):
            raise InputError(f"step_height must be over 0 and at most {MAX_STEP_HEIGHT_M} meters, got {step_height!r}")
        self.step_height = float(step_height)
        register_fork_handler()
        self.model = model if isinstance(model, Model) else load_model(model)
        config = self.model.config.preprocessing
        self.preprocessor = Preprocessor(config, beam_layout, min_range, ego_box)
        self.backend = create_backend(backend, device) if isinstance(backend, str) else backend
        start_precompilation(includes_convolution=isinstance(self.backend, NumbaBackend))
        self.classes = self.model.config.classes
        self.class_names = [point_class.name for point_class in self.classes]
        self.class_colours = np.array([point_class.colour for point_class in self.classes], np.uint8)
        self.uses_intensity = config.features == "raw"
        network = FusedNetwork(self.model.network, self.backend)
        self.pipeline: Pipeline = HostPipeline(network, config.voxel_size)
        if self.backend.supports_static_shapes and not self.uses_intensity:
            from lidar_seg_ros.inference.gpu.pipeline import CudaGraphPipeline  # imports Triton, which is optional

            self.pipeline = CudaGraphPipeline(network, config.voxel_size)

    def segment(
        self,
        points: ArrayLike,
        ring: ArrayLike | None = None,
        up: ArrayLike | None = None,
        origin: ArrayLike | None = None,
        previous: GroundPlane | None = None,
    ) -> Segmentation:
        """Label (N, 3) or (N, 4) points: x, y, z in meters, and intensity. Raises InputError for invalid input.

        Args:
            points: in any frame. Only a model with raw features uses intensity.
            ring: (N,) each point's beam number, if the driver supplies it.
            up: (3,) the direction against gravity, in the cloud's frame. By default it is estimated.
            origin: (3,) the sensor's position in the cloud's frame, in meters. By default it is estimated.
            previous: `ground` of the same sensor's last result, which keeps the estimates steady.
        """
        cloud = np.asarray(points)
        if cloud.ndim != 2 or cloud.shape[1] not in (3, 4) or cloud.dtype.kind not in "fiu":
            raise InputError(f"points must be an (N, 3) or (N, 4) array of numbers, got {cloud.shape} {cloud.dtype}")
        check_point_count(len(cloud))
        rings = None if ring is None else np.asarray(ring)
        if rings is not None and (rings.shape != (len(cloud),) or rings.dtype.kind not in "fiu"):
            raise InputError(f"ring must be {len(cloud)} numbers, got {rings.shape} {rings.dtype}")
        if self.uses_intensity and cloud.shape[1] == 3:
            raise InputError("this model was trained on intensity, and the cloud has none")
        timer = StageTimer()
        return self._segment_scan(
            cloud, self.preprocessor.process_scan(cloud, rings, timer, up, origin, previous), timer
        )

    def warm_up(self) -> None:
        """Compile or load every kernel now, so that no scan waits for one."""
        self.pipeline.warm_up()
        self.preprocessor.warm_up()
        layout, points, ring = make_warm_up_scan()
        find_beams(points)
        match_beams(points, None, layout)
        cloud = np.pad(points, ((0, 0), (0, 1)))
        cloud[0] = np.nan  # missing returns have their own kernel
        scan = Preprocessor(self.preprocessor.config, layout).process_scan(cloud, ring)
        result = self._segment_scan(cloud, scan, StageTimer())
        _ = result.obstacles, result.probabilities, result.entropy

    def _segment_scan(self, cloud: FloatArray, scan: PreprocessedScan | None, timer: StageTimer) -> Segmentation:
        if scan is None:
            labels = np.zeros(len(cloud), np.uint8)
            confidence = np.zeros(len(cloud), np.float32)
            obstacle_filter = self._create_obstacle_filter(cloud, None, labels)
            return Segmentation(labels, confidence, labels > 0, None, obstacle_filter)
        has_fixed_layout = self.preprocessor.beam_layout is not None
        prediction = predict_scan(self.pipeline, cloud, scan, has_fixed_layout, timer)
        labels, confidence = prediction.compute_point_labels()
        kept = labels > 0 if scan.match is None else scan.get_kept_mask()
        if not has_fixed_layout:
            kept[scan.valid_indices.take(prediction.isolated_indices)] = True
        missing_beams = () if scan.match is None else tuple(scan.match.missing.tolist())
        obstacle_filter = self._create_obstacle_filter(cloud, scan, labels)
        timer.end_stage("postprocessing")
        return Segmentation(
            labels,
            confidence,
            kept,
            scan.ground,
            obstacle_filter,
            prediction,
            missing_beams,
            scan.warnings,
            timer.durations_ms,
        )

    def _create_obstacle_filter(
        self, cloud: FloatArray, scan: PreprocessedScan | None, labels: UInt8Array
    ) -> ObstacleFilter:
        # The filter runs later, when the caller may have modified `cloud` or `labels`, so it gets copies.
        unlabeled_indices = np.flatnonzero(labels == 0)
        unlabeled_points = cloud.take(unlabeled_indices, axis=0)[:, :3]
        ego_box = self.preprocessor.ego_box
        return ObstacleFilter(
            self.classes, self.step_height, ego_box, scan, labels.copy(), unlabeled_indices, unlabeled_points
        )
