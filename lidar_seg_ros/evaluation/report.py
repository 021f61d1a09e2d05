"""Evaluation reports as text, JSON and self-contained HTML."""

from base64 import b64encode
from collections.abc import Sequence
from io import BytesIO
from itertools import zip_longest
from typing import Literal

import jinja2
import numpy as np
from PIL import Image
from pydantic import BaseModel
from tabulate import tabulate

from lidar_seg_ros.common.errors import InputError
from lidar_seg_ros.evaluation.camera import Camera
from lidar_seg_ros.evaluation.metrics import RANGE_EDGES_M, ScoredScan, SegmentationMetrics, compute_miou
from lidar_seg_ros.evaluation.rendering import TOP_VIEW_SIDE_PX, level_scan, select_framed_points
from lidar_seg_ros.model.classes import Colour

_NEUTRAL_COLOUR = (70, 72, 80)
_ERROR_COLOUR = (255, 60, 60)
PREDICTED_TRUTH_WARNING = (
    "the ground truth is a model's predictions, so the scores measure agreement with that model, not accuracy; "
    "after correcting the labels, set `labels: truth` in the sequence's lidar_seg.yaml"
)


class ClassMetrics(BaseModel):
    name: str
    iou: float | None  # percent; None if the class has no ground truth
    points: int
    precision: float | None = None  # percent; None if the class was not predicted on a scored point
    recall: float | None = None
    ignored_predictions: int = 0  # predictions of this class on points that are not scored
    precision_with_ignored: float | None = None  # with those as false positives


class RangeMetrics(BaseModel):
    from_m: float
    to_m: float | None
    miou: float | None
    points: int

    @property
    def name(self) -> str:
        return f"{self.from_m:g} m and more" if self.to_m is None else f"{self.from_m:g} to {self.to_m:g} m"


class ScanMetrics(BaseModel):
    name: str
    wrong_percent: float


class ReplayMetrics(BaseModel):
    sent: int
    dropped: int
    latency_ms: dict[str, float]  # from publishing a scan to receiving its labels

    @classmethod
    def from_latencies(cls, sent_count: int, latencies_s: list[float]) -> "ReplayMetrics":
        """Summarize a replay. `latencies_s` has one entry for each scan that was not dropped."""
        percentiles_ms = np.percentile(latencies_s, [50, 95, 100]) * 1000
        return cls(
            sent=sent_count,
            dropped=sent_count - len(latencies_s),
            latency_ms=dict(zip(("median", "p95", "worst"), percentiles_ms, strict=True)),
        )

    def format_text(self) -> str:
        latency = ", ".join(f"{name} {value:.0f} ms" for name, value in self.latency_ms.items())
        return (
            f"The node answered {self.sent - self.dropped} of {self.sent} scans and dropped {self.dropped}. "
            f"Round-trip latency: {latency}."
        )


class Report(BaseModel):
    """The schema of the JSON report. Keys are only added within a format version."""

    format_version: Literal[1] = 1
    data: str
    model: str
    class_set: str
    scans: int
    miou: float  # over the classes with ground truth
    miou_all_classes: float  # with the other classes as 0, as in the official evaluation scripts
    calibration_error: float | None = None  # percentage points
    classes: list[ClassMetrics]
    by_range: list[RangeMetrics]
    confusion: list[list[int]]  # [truth][prediction]; the last column counts predictions outside the class set
    worst_scans: list[ScanMetrics]
    replay: ReplayMetrics | None = None
    temporal: bool = False  # whether each scan was labeled with its predecessors
    flicker: float | None = None  # percent
    predicted_truth: bool = False  # whether the ground truth is marked as a model's predictions
    warnings: list[str] = []  # why the scores may be wrong

    @classmethod
    def from_metrics(
        cls,
        metrics: SegmentationMetrics,
        data_title: str,
        model_name: str,
        replay: ReplayMetrics | None = None,
        temporal: bool = False,
        predicted_truth: bool = False,
    ) -> "Report":
        """Raise InputError if no point was scored."""
        if not metrics.confusion.any():
            raise InputError(f"{data_title}: no point has ground truth in the class set {metrics.class_set.name}")
        warnings = [f"{count} of {metrics.scan_count} scans: {text}" for text, count in metrics.warning_counts.items()]
        range_rows = zip_longest(RANGE_EDGES_M, RANGE_EDGES_M[1:], metrics.confusion_by_range)
        return cls(
            data=data_title,
            model=model_name,
            class_set=metrics.class_set.name,
            scans=metrics.scan_count,
            miou=metrics.miou,
            miou_all_classes=float(np.nan_to_num(metrics.iou).mean()),
            calibration_error=metrics.calibration_error,
            classes=_list_class_metrics(metrics),
            by_range=[
                RangeMetrics(
                    from_m=start,
                    to_m=stop,
                    miou=compute_miou(confusion) if confusion.any() else None,
                    points=int(confusion.sum()),
                )
                for start, stop, confusion in range_rows
            ],
            confusion=metrics.confusion.tolist(),
            worst_scans=[ScanMetrics(name=scan.name, wrong_percent=scan.error_percent) for scan in metrics.worst_scans],
            replay=replay,
            temporal=temporal,
            flicker=metrics.flicker,
            predicted_truth=predicted_truth,
            warnings=[PREDICTED_TRUTH_WARNING] * predicted_truth + warnings,
        )

    def format_text(self) -> str:
        """Format the report for a terminal. The last line holds the mIoU."""
        sections = [f"{self.data}, {self.scans} scans{', temporal' * self.temporal}"]
        sections += [f"Warning: {warning}" for warning in self.warnings]
        if self.replay:
            sections.append(self.replay.format_text())
        sections.append(f"Confusion, in percent of each true class\n{self._format_confusion_table()}")
        sections.append(
            _format_iou_table("Range", "mIoU", [(band.name, band.miou, band.points) for band in self.by_range])
        )
        if self.calibration_error is not None:
            sections.append(f"Calibration error: {self.calibration_error:.1f} points")
        if self.flicker is not None:
            sections.append(f"Flicker: {self.flicker:.1f}% of static points change their label between scans")
        return "\n\n".join([*sections, self._format_precision_table(), self.format_class_table()])

    def format_class_table(self) -> str:
        point_count = sum(row.points for row in self.classes)
        rows = [(row.name, row.iou, row.points) for row in self.classes]
        if any(row.iou is None for row in self.classes):
            rows.append((f"mean of all {len(self.classes)}", self.miou_all_classes, point_count))
        return _format_iou_table(self.class_set, "IoU", [*rows, ("mIoU", self.miou, point_count)])

    def render_html(self, metrics: SegmentationMetrics) -> str:
        """Render the report with embedded images of the worst scans in `metrics`."""
        colours = [point_class.colour for point_class in metrics.class_set.get_model_classes()[1:]]
        environment = jinja2.Environment(loader=jinja2.PackageLoader(__package__, "."), autoescape=True)
        images = [_render_scan_images(scan, colours) for scan in metrics.worst_scans]
        return environment.get_template("report.html").render(report=self, colours=colours, images=images)

    def _format_precision_table(self) -> str:
        headers = ("Class", "recall", "precision", "with ignored", "predictions on ignored points")
        rows = [
            (
                row.name,
                *map(_format_percent, (row.recall, row.precision, row.precision_with_ignored)),
                f"{row.ignored_predictions:,}",
            )
            for row in self.classes
        ]
        return _format_table(headers, rows)

    def _format_confusion_table(self) -> str:
        # The header is an ordinary row: tabulate pads headers, which would make 19 classes too wide for a terminal.
        rows: list[list[object]] = [["", "", *range(1, len(self.classes) + 1), "out"]]
        for number, (row, counts) in enumerate(zip(self.classes, self.confusion, strict=True), 1):
            if row.points:
                rows.append([number, row.name, *(round(100 * count / row.points) or "." for count in counts)])
        return tabulate(rows, tablefmt="plain", disable_numparse=True, stralign="right", colalign=("right", "left"))


def _list_class_metrics(metrics: SegmentationMetrics) -> list[ClassMetrics]:
    columns = {
        "iou": metrics.iou,
        "points": metrics.confusion.sum(axis=1),
        "precision": metrics.precision,
        "recall": metrics.recall,
        "ignored_predictions": metrics.ignored_predictions,
        "precision_with_ignored": metrics.precision_with_ignored,
    }
    return [
        ClassMetrics.model_validate(
            {"name": name} | {key: None if np.isnan(row[i]) else row[i] for key, row in columns.items()}
        )
        for i, name in enumerate(metrics.class_set.classes)
    ]


def _format_iou_table(name_header: str, iou_header: str, rows: list[tuple[str, float | None, int]]) -> str:
    cells = [(name, _format_percent(iou), f"{point_count:,}") for name, iou, point_count in rows]
    return _format_table((name_header, iou_header, "points"), cells)


def _format_table(headers: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    alignments = ("left", *["right"] * (len(headers) - 1))
    return tabulate(rows, headers, tablefmt="plain", disable_numparse=True, colalign=alignments)


def _format_percent(value: float | None) -> str:
    return "-" if value is None else f"{value:.1f}"


def _render_scan_images(scan: ScoredScan, colours: list[Colour]) -> dict[str, str]:
    """Return top views as base64 PNG, by caption. Unscored points are omitted because they would occlude the rest."""
    leveled = level_scan(scan.points)
    if leveled is None:
        return {}
    scored_mask = scan.truth.take(leveled.valid_indices) >= 0
    scored_indices = leveled.valid_indices[scored_mask]
    truth = scan.truth.take(scored_indices)
    prediction = scan.prediction.take(scored_indices)
    palette = np.array([*colours, _ERROR_COLOUR, _NEUTRAL_COLOUR], np.uint8)  # IGNORE_INDEX selects the last entry
    panels = {"Ground truth": truth, "Prediction": prediction, "Errors in red": np.where(truth == prediction, -1, -2)}
    points = leveled.points[scored_mask]
    camera = Camera.fit_top_view(TOP_VIEW_SIDE_PX, select_framed_points(points, leveled.view_radius))
    return {caption: _encode_png(camera.render_points(points, palette[indices])) for caption, indices in panels.items()}


def _encode_png(image: Image.Image) -> str:
    buffer = BytesIO()
    image.save(buffer, "PNG")
    return b64encode(buffer.getvalue()).decode()
