"""lidar-seg evaluate"""

import json
import logging
import math
from argparse import Namespace
from importlib.util import find_spec
from pathlib import Path

from tqdm import tqdm

from lidar_seg_ros.cli.drive import check_pose_options
from lidar_seg_ros.cli.options import create_segmenter, get_source_options, reject_options
from lidar_seg_ros.common import distributed
from lidar_seg_ros.common.errors import InputError, prefix_errors
from lidar_seg_ros.datasets.scan_source import has_predicted_truth
from lidar_seg_ros.evaluation.evaluator import EvaluationData, compute_offsets, evaluate_segmenter, evaluate_sequences
from lidar_seg_ros.evaluation.metrics import SegmentationMetrics
from lidar_seg_ros.evaluation.report import PREDICTED_TRUTH_WARNING, ReplayMetrics, Report
from lidar_seg_ros.io.atomic_write import check_output_absent, write_atomically
from lidar_seg_ros.io.bag_reader import is_bag
from lidar_seg_ros.io.point_cloud import get_precise_positions
from lidar_seg_ros.io.scan_source import StampedCloud
from lidar_seg_ros.model.class_set import ClassSet
from lidar_seg_ros.model.serialization import load_model
from lidar_seg_ros.preprocessing.subsampler import Subsampler
from lidar_seg_ros.sensor.layouts import load_layout
from lidar_seg_ros.sparse.factory import create_backend

logger = logging.getLogger(__name__)


def run(arguments: Namespace) -> None:
    for output_path in filter(None, (arguments.json, arguments.html)):
        check_output_absent(output_path)
    if arguments.json and arguments.json == arguments.html:
        raise InputError(f"--json and --html must be different files, got {arguments.json} for both")
    data = _open_data(arguments)
    class_set = ClassSet(arguments.classes)
    subsampler = Subsampler(load_layout(arguments.sensor)) if arguments.sensor else None

    model = arguments.model
    temporal = arguments.temporal
    replay_metrics = None
    if arguments.replay or arguments.node:
        metrics, model, temporal, replay_metrics = _evaluate_node(arguments, data, class_set, subsampler)
    else:
        reject_options(arguments, "a replay", "speed")
        with distributed.join_process_group(create_backend(arguments.backend, arguments.device).device) as device:
            segmenter = create_segmenter(Namespace(**vars(arguments) | {"device": device}))
            if temporal:
                metrics = evaluate_sequences(segmenter, data, class_set, subsampler, not arguments.ignore_poses)
            else:
                metrics = evaluate_segmenter(segmenter, data, class_set, subsampler)
            if not distributed.is_main_process():
                return

    title = f"{data.title}, as {subsampler.format_summary()}" if subsampler else data.title
    model_name = "the shipped one" if model in (None, "default") else Path(model).name
    report = Report.from_metrics(metrics, title, model_name, replay_metrics, temporal, has_predicted_truth(data.source))
    if report.predicted_truth:
        logger.warning(PREDICTED_TRUTH_WARNING)
    print(report.format_text())
    if arguments.json:
        with write_atomically(arguments.json) as temporary_path:
            temporary_path.write_text(report.model_dump_json(indent=2) + "\n", "utf-8")
    if arguments.html:
        with write_atomically(arguments.html) as temporary_path:
            temporary_path.write_text(report.render_html(metrics), "utf-8")


def _open_data(arguments: Namespace) -> EvaluationData:
    pose_options = ("fixed_frame", "odometry_topic", "ignore_poses")
    if not arguments.temporal:
        reject_options(arguments, "--temporal", *pose_options)
    if arguments.replay or arguments.node:
        reject_options(arguments, "scoring without a node: a replay publishes no poses", *pose_options)
    if arguments.node:
        node_options = ("temporal", "min_range", "ego_box", "up", "origin", "base_frame")
        reject_options(arguments, "a node that this command starts: set the running node's parameter", *node_options)
    check_pose_options(arguments)
    options = get_source_options(arguments)
    if is_bag(arguments.input):
        reject_options(arguments, "a data set", "split")
        return EvaluationData.from_bag(arguments.input, arguments.topic, arguments.truth_field, options)
    reject_options(arguments, "a bag", "topic", "truth_field")
    return EvaluationData.from_dataset(arguments.input, arguments.split or "val", options, arguments.temporal)


def _evaluate_node(
    arguments: Namespace, data: EvaluationData, class_set: ClassSet, subsampler: Subsampler | None
) -> tuple[SegmentationMetrics, str | None, bool, ReplayMetrics]:
    """Replay `data` through a node. Return its scores, its model, whether it is temporal, and the replay's metrics."""
    if find_spec("rclpy") is None:
        raise InputError("--replay and --node need rclpy: source ROS 2")
    from lidar_seg_ros.ros.replay import NODE_MODULE, ReplayResult, open_replay_client

    speed = 1 if arguments.speed is None else arguments.speed
    if not 0 < speed < math.inf:
        raise InputError(f"--speed must be finite and above 0, got {speed}")

    first_scan = data.source.first_scan
    with open_replay_client(arguments.node, [NODE_MODULE, *_build_node_arguments(arguments, first_scan)]) as client:
        model = arguments.model
        temporal = arguments.temporal
        if arguments.node:
            model = model or client.get_model_parameter() or None
            if temporal := client.is_temporal():
                logger.warning(f"{arguments.node} is temporal, so its scores are not comparable with single-scan ones")
        class_names = [point_class.name for point_class in load_model(model).config.classes]
        metrics = SegmentationMetrics(class_set, class_names, data.truth_field.label_space)
        latencies_s = []

        def score_result(result: ReplayResult) -> None:
            latencies_s.append(result.latency)
            labels = result.cloud["label"].reshape(-1)
            with prefix_errors(result.name):
                raw_ids = data.truth_field.read_labels(result.cloud).class_ids
                if labels.max(initial=0) >= len(class_names):
                    raise InputError(
                        f"the node published the label {labels.max()}, but the model has {len(class_names)} classes: "
                        "pass the node's model with --model"
                    )
            offsets = compute_offsets(get_precise_positions(result.cloud), first_scan.origin)
            metrics.add_scan(labels, raw_ids, offsets, result.name, result.cloud["confidence"].flatten())

        scans = data.source.read(range(len(data.source)))
        if subsampler:
            scans = (scan._replace(cloud=subsampler(scan.cloud, scan.up, scan.origin)[0]) for scan in scans)
        progress = tqdm(scans, "replaying", len(data.source), unit="scan", disable=None, leave=False)
        sent_count = client.replay_scans(progress, score_result, speed)
    return metrics, model, temporal, ReplayMetrics.from_latencies(sent_count, latencies_s)


def _build_node_arguments(arguments: Namespace, first_scan: StampedCloud) -> list[str]:
    """Return the ROS arguments that forward the model, the segmenter options and the mounting to a new node."""
    parameters: dict[str, object] = {name: getattr(arguments, name) for name in ("backend", "device", "beam_layout")}
    if arguments.node and set(parameters.values()) != {"auto"}:
        raise InputError("--backend, --device and --beam-layout cannot be used with --node: set the node's parameters")
    parameters |= {name: getattr(arguments, name) for name in ("model", "min_range", "temporal")}
    # A replay publishes no TF, so the mounting that --base-frame gives is passed as parameters too.
    vectors = {"ego_box": arguments.ego_box, "up": first_scan.up, "origin": first_scan.origin}
    parameters |= {name: list(map(float, vector)) for name, vector in vectors.items() if vector is not None}
    node_arguments = ["--ros-args"]
    for name, value in parameters.items():
        if value is not None:
            # rcl parses the value as YAML, of which JSON is a subset.
            node_arguments += ["-p", f"{name}:={json.dumps(value, ensure_ascii=False)}"]
    return node_arguments
