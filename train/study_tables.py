"""The tables of the study in Markdown, with the published results next to the reproduced ones."""

from collections.abc import Callable, Sequence

import numpy as np
from study_plan import CROSS_SENSOR, PLAIN, SEEDS, SUBSAMPLED, TEN_CLASS_SETS, Run, Study
from tabulate import tabulate

from lidar_seg_ros.common.arrays import FloatArray
from lidar_seg_ros.evaluation.report import Report
from lidar_seg_ros.model.class_set import LabelSpace

ReportLoader = Callable[[Run, LabelSpace], Report]  # the report of a run on a target domain

_DOMAIN_TITLES = {"semantickitti": "SemanticKITTI", "nuscenes": "nuScenes", "a2d2": "A2D2"}
_RECIPE_TITLES = {PLAIN: "plain", SUBSAMPLED: "with subsampling", CROSS_SENSOR: "cross-sensor"}

# Song, Lee and Hwang, "Understanding Cross-Domain Robustness in LiDAR Semantic Segmentation", on the full data sets.
_PUBLISHED_TABLE_I = {  # [source][target]: mIoU
    "semantickitti": {"semantickitti": 74.95, "a2d2": 16.27},
    "a2d2": {"semantickitti": 22.16, "a2d2": 35.50},
}
_PUBLISHED_TABLE_II = {  # [target, recipe]: the IoU of each class of complete10, then their mean
    ("semantickitti", PLAIN): (94.35, 67.88, 47.29, 58.94, 68.32, 67.06, 95.86, 82.66, 75.98, 91.15, 74.95),
    ("a2d2", PLAIN): (43.88, 39.42, 0.00, 12.88, 0.00, 24.82, 1.10, 0.85, 0.22, 39.44, 16.27),
    ("a2d2", SUBSAMPLED): (44.10, 38.89, 1.04, 13.06, 0.12, 27.00, 0.09, 1.16, 0.51, 39.29, 16.53),
}


def format_tables(study: Study, load_report: ReportLoader) -> str:
    caveat = "**These figures are from the sample setting, and cannot be compared with the published ones.** "
    sections = [
        f"{caveat if study.setting == 'sample' else ''}mIoU is the mean over the classes with ground truth. "
        '"All" counts the other classes as 0, as the study does.',
        *(_format_table_i(study, load_report, classes) for classes in TEN_CLASS_SETS),
        *(_format_table_ii(study, load_report, classes, list(_RECIPE_TITLES)) for classes in TEN_CLASS_SETS),
        _format_seed_table(study, load_report),
        _format_table_ii(study, load_report, "common6", [SUBSAMPLED, CROSS_SENSOR]),
    ]
    return "\n\n".join(sections) + "\n"


def _format_table_i(study: Study, load_report: ReportLoader, classes: str) -> str:
    rows = []
    for run in (*(Run(PLAIN, classes, source) for source in study.roots), Run(CROSS_SENSOR, classes)):
        reports = (load_report(run, target) for target in study.roots)
        row_title = f"{_DOMAIN_TITLES[run.source]}, {_RECIPE_TITLES[run.recipe]}"
        rows.append([row_title, *(f"{report.miou:.1f} ({report.miou_all_classes:.1f})" for report in reports)])
        if run.recipe == PLAIN and (published := _PUBLISHED_TABLE_I.get(run.source)):
            cells = (f"*({published[target]:.2f})*" if target in published else "" for target in study.roots)
            rows.append(["*published*", *cells])
    headers = ["Source \\ target", *(_DOMAIN_TITLES[target] for target in study.roots)]
    return _format_section(f"Table I, {classes}: mIoU (all)", headers, rows)


def _format_table_ii(study: Study, load_report: ReportLoader, classes: str, recipes: list[str]) -> str:
    rows = []
    for target in study.roots:
        reports = {recipe: load_report(Run(recipe, classes), target) for recipe in recipes}
        class_metrics = reports[CROSS_SENSOR].classes
        rows.append([f"**{_DOMAIN_TITLES[target]}**, points", *(f"{row.points:,}" for row in class_metrics), "", ""])
        for recipe, report in reports.items():
            values = (*(row.iou for row in report.classes), report.miou, report.miou_all_classes)
            rows.append([_RECIPE_TITLES[recipe], *("-" if value is None else f"{value:.1f}" for value in values)])
            if classes == "complete10" and (published := _PUBLISHED_TABLE_II.get((target, recipe))):
                *class_cells, mean_cell = (f"*{value:.2f}*" for value in published)
                rows.append(["*published*", *class_cells, "", mean_cell])
    title = f"{'Table II, ' if classes in TEN_CLASS_SETS else ''}{classes}: IoU with SemanticKITTI as the source"
    return _format_section(title, ["Target", *(row.name for row in class_metrics), "mIoU", "All"], rows)


def _format_seed_table(study: Study, load_report: ReportLoader) -> str:
    rows = []
    for target in study.roots:
        plain, subsampled = (
            np.array([load_report(Run(recipe, "complete10", seed=seed), target).miou_all_classes for seed in SEEDS])
            for recipe in (PLAIN, SUBSAMPLED)
        )
        baseline, treatment = (_PUBLISHED_TABLE_II.get((target, recipe)) for recipe in (PLAIN, SUBSAMPLED))
        rows.append(
            [
                _DOMAIN_TITLES[target],
                _format_statistics(plain, ".1f"),
                _format_statistics(subsampled, ".1f"),
                _format_statistics(subsampled - plain, "+.1f"),
                f"*{treatment[-1] - baseline[-1]:+.2f}*" if baseline and treatment else "",
            ]
        )
    title = f"Subsampling over {len(SEEDS)} seeds, complete10 (all): each seed, mean ± standard deviation"
    return _format_section(title, ["Target", "Plain", "With subsampling", "Gain", "Published gain"], rows)


def _format_statistics(values: FloatArray, format_spec: str) -> str:
    samples = ", ".join(format(value, format_spec) for value in values)
    return f"{samples}: {values.mean():{format_spec}} ± {values.std(ddof=1):.1f}"


def _format_section(title: str, headers: Sequence[str], rows: list[list[str]]) -> str:
    table = tabulate(rows, headers, tablefmt="pipe", disable_numparse=True, stralign="right", colalign=("left",))
    return f"### {title}\n\n{table}"
