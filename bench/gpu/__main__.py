"""On a GPU: check the triton back end against the CPU, run every command on it, and time it against spconv.

usage: python -m bench.gpu [SCAN ...]     by default a simulated 64-beam scan

It needs no ROS and no data set. The exit status is 1 if a check or a section fails.
"""

import argparse
import os
import sys
import time
import traceback
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path
from tempfile import TemporaryDirectory

import torch

from bench.clouds import read_last_cloud
from bench.gpu import checks, inference, training
from bench.timing import write_random_model
from lidar_seg_ros.io.point_cloud import get_positions, get_rings
from lidar_seg_ros.model.serialization import SHIPPED_MODEL

RECIPES = [Path(__file__).parents[2] / f"train/{name}.yaml" for name in ("default", "minkunet34")]
SECTIONS = ("checks", "commands", "inference", "profile", "variants", "training")


def fill_kernel_caches(models, sections):
    """Compile in parallel processes. Numba and Triton cache their kernels on disk."""
    jobs = [(inference.compile_kernels, models[0], "numba")]
    jobs += [(inference.compile_kernels, model, "triton") for model in models]
    if {"checks", "commands", "training"} & set(sections):
        jobs += [(training.compile_kernels, recipe, "triton") for recipe in RECIPES]
        jobs += [(training.compile_kernels, RECIPES[0], "numba")]
    if "variants" in sections:
        jobs += [(inference.compile_variant, model, name) for model in models for name in inference.VARIANTS]
    with ProcessPoolExecutor(mp_context=get_context("spawn")) as pool:
        for future in [pool.submit(*job) for job in jobs]:
            future.result()


def run_section(name, function, *arguments):
    """A failure is recorded and does not end the run, because a GPU may be available only once."""
    start = time.monotonic()
    print(f"\n== {name}", flush=True)
    try:
        function(*arguments)
    except Exception:
        traceback.print_exc(file=sys.stdout)
        checks.failures.append(name)
    print(f"({time.monotonic() - start:.0f} s)", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("scans", nargs="*", type=Path)
    parser.add_argument("--interpret", action="store_true", help="without a GPU: a few points, in Triton's interpreter")
    parser.add_argument("--model", type=Path, default=SHIPPED_MODEL)
    parser.add_argument("--sections", nargs="+", choices=SECTIONS, default=SECTIONS)
    arguments = parser.parse_args()
    if arguments.interpret:
        os.environ["TRITON_INTERPRET"] = "1"
        scans = [checks.simulate_scan("VLP-16", 6)]
        run_section("checks", checks.check_kernels, arguments.model, scans, ["auto"])
        run_section("inference", inference.time_segmenters, [arguments.model], scans, 0)
    elif not torch.cuda.is_available():
        sys.exit("There is no GPU. --interpret runs a part of this command without one.")
    else:
        print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}, {os.cpu_count()} CPU cores")
        scans = [(get_positions(cloud), get_rings(cloud)) for cloud in map(read_last_cloud, arguments.scans)]
        scans = scans or [checks.simulate_scan("HDL-64E", 1900)]
        with TemporaryDirectory() as directory:
            models = [arguments.model, write_random_model(RECIPES[1], directory)]
            run_section("compilation", fill_kernel_caches, models, arguments.sections)
            sections = {
                "checks": (checks.check_kernels, arguments.model, scans + checks.simulate_varied_scans()),
                "commands": (checks.check_commands, arguments.model, RECIPES[0], Path(directory)),
                "inference": (inference.time_segmenters, models, scans, 1),
                "profile": (inference.profile_kernels, models, scans[0]),
                "variants": (inference.time_variants, models, scans[0]),
                "training": (training.time_steps, RECIPES, scans[0][0]),
            }
            for name in arguments.sections:
                run_section(name, *sections[name])
    sys.exit(f"\nFAILED: {'; '.join(checks.failures)}" if checks.failures else 0)


if __name__ == "__main__":
    main()
