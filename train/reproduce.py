"""Train and evaluate the cross-domain study, print its tables and draw its figure 2. A second call resumes.

The full setting trains MinkUNet34 and needs a GPU. The sample setting is sized for two cores and a sample of the data.
"""

import argparse
import os
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor, as_completed
from pathlib import Path
from queue import SimpleQueue

import torch
import yaml
from study_figure import draw_figure_2
from study_plan import Run, Study
from study_tables import format_tables
from tqdm import tqdm

from lidar_seg_ros.cli.main import run_with_exit_code
from lidar_seg_ros.common.config import read_json, read_yaml
from lidar_seg_ros.common.errors import InputError
from lidar_seg_ros.common.jit import get_thread_count
from lidar_seg_ros.evaluation.report import Report
from lidar_seg_ros.io.atomic_write import write_atomically
from lidar_seg_ros.model.class_set import LABEL_SPACES


class StudyRunner:
    """Calls `lidar-seg train` and `evaluate` for `job_count` runs at a time. Existing outputs are not recomputed."""

    def __init__(self, study: Study, output_directory: Path, job_count: int) -> None:
        self._study = study
        self._output_directory = output_directory
        self._job_count = job_count
        self._free_devices: SimpleQueue[str] = SimpleQueue()
        gpu_count = torch.cuda.device_count()
        for job_index in range(job_count):
            self._free_devices.put(f"cuda:{job_index % gpu_count}" if gpu_count else "cpu")
        threads_per_job = str(max(1, get_thread_count() // job_count))
        self._environment = os.environ | {"NUMBA_NUM_THREADS": threads_per_job, "OMP_NUM_THREADS": threads_per_job}
        self._lock = threading.Lock()  # guards the next two attributes
        self._processes: list[subprocess.Popen[bytes]] = []
        self._is_stopped = False

    def execute_runs(self, runs: list[Run]) -> None:
        """Raise InputError, and terminate the other subprocesses, as soon as one fails."""
        for run in runs:
            self._write_recipe(run)
        with ThreadPoolExecutor(self._job_count) as pool:
            try:
                futures = [pool.submit(self._execute_run, run) for run in runs]
                description = f"runs (logs in {self._output_directory})"
                for future in tqdm(as_completed(futures), description, len(futures), unit="run"):
                    future.result()
            finally:
                with self._lock:
                    self._is_stopped = True
                    for process in self._processes:
                        process.terminate()

    def get_report_path(self, run: Run, target: str) -> Path:
        return self._output_directory / run.name / f"{target}.json"

    def _write_recipe(self, run: Run) -> None:
        path = self._output_directory / run.name / "recipe.yaml"
        recipe = self._study.build_recipe(run)
        if not path.exists():
            with write_atomically(path) as temporary_path:
                temporary_path.write_text(yaml.safe_dump(recipe, sort_keys=False, default_flow_style=None))
        elif read_yaml(path, dict) != recipe:
            raise InputError(
                f"{path.parent} is from another recipe, setting or data root: remove it or choose another output"
            )

    def _execute_run(self, run: Run) -> None:
        run_directory = self._output_directory / run.name
        model_path = run_directory / "model.safetensors"
        device = self._free_devices.get()
        try:
            if not model_path.exists():
                for target in LABEL_SPACES:  # reports of a previous model are stale
                    self.get_report_path(run, target).unlink(missing_ok=True)
                self._run_cli(
                    run_directory, "train", run_directory / "recipe.yaml", "-o", model_path, "--device", device
                )
            for target, root in self._study.roots.items():
                if not (report_path := self.get_report_path(run, target)).exists():
                    split = self._study.get_split(run, target)
                    options = "--classes", run.classes, "--split", split, "--device", device, "--json", report_path
                    self._run_cli(run_directory, "evaluate", root, "--model", model_path, *options)
        finally:
            self._free_devices.put(device)

    def _run_cli(self, run_directory: Path, *arguments: object) -> None:
        command = [sys.executable, "-m", "lidar_seg_ros.cli.main", *map(str, arguments)]
        log_path = run_directory / "log.txt"
        with self._lock, log_path.open("ab") as log_file:
            if self._is_stopped:
                raise InputError("the study was stopped")
            process = subprocess.Popen(command, stdout=log_file, stderr=log_file, env=self._environment)
            self._processes.append(process)
        if process.wait():
            last_line = "".join(log_path.read_text(errors="replace").splitlines()[-1:])
            raise InputError(f"{arguments[0]} exited with status {process.returncode}, see {log_path}: {last_line}")


def reproduce_study(arguments: argparse.Namespace) -> None:
    for option in ("jobs", "steps"):
        if (value := getattr(arguments, option)) is not None and value < 1:
            raise InputError(f"--{option} must be at least 1, got {value}")
    if arguments.setting == "full" and not torch.cuda.is_available():
        raise InputError("--setting full needs a GPU: without one, use --setting sample")
    roots = {label_space: root.resolve() for label_space in LABEL_SPACES if (root := getattr(arguments, label_space))}
    study = Study(roots, arguments.setting, arguments.steps)
    output_directory = arguments.output or Path("runs", arguments.setting)
    figure_path = output_directory / "figure2.png"
    tables_path = output_directory / "tables.md"
    study.check_datasets()
    runner = StudyRunner(study, output_directory, arguments.jobs)
    if not figure_path.exists():
        draw_figure_2(roots["semantickitti"], roots["a2d2"], figure_path)
    runner.execute_runs(study.list_runs())

    tables = format_tables(study, lambda run, target: read_json(runner.get_report_path(run, target), Report))
    with write_atomically(tables_path, replace=True) as temporary_path:
        temporary_path.write_text(tables, "utf-8")
    print(f"{tables}\nwrote {tables_path} and {figure_path}")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    for label_space in LABEL_SPACES:
        parser.add_argument(f"--{label_space}", type=Path, metavar="ROOT", required=label_space != "nuscenes")
    parser.add_argument("--setting", choices=("full", "sample"), required=True)
    parser.add_argument("-o", "--output", type=Path, help="the output directory (default: runs/SETTING)")
    parser.add_argument("--steps", type=int, help="training steps of each run (default: the setting's)")
    parser.add_argument(
        "--jobs",
        type=int,
        default=torch.cuda.device_count() or get_thread_count(),
        help="concurrent runs (default: one per GPU, or one per core without a GPU)",
    )
    return run_with_exit_code(lambda: reproduce_study(parser.parse_args()), parser.prog)


if __name__ == "__main__":
    sys.exit(main())
