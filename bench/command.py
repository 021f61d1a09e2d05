"""Duration and peak memory of a lidar-seg command."""

import subprocess
import sys
from typing import NamedTuple

# A child's ru_maxrss starts at its parent's resident size, so a small intermediate process starts the command.
_LAUNCHER = """
import resource, subprocess, sys, time
start = time.perf_counter()
status = subprocess.call(sys.argv[1:], stdout=subprocess.DEVNULL)
print(time.perf_counter() - start, resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)
sys.exit(status)
"""


class CommandUsage(NamedTuple):
    duration_s: float
    peak_memory_mb: float


def measure_command(*arguments):
    """Run lidar-seg with `arguments`. Exits with its error output if it fails."""
    command = [sys.executable, "-m", "lidar_seg_ros.cli.main", *map(str, arguments)]
    result = subprocess.run([sys.executable, "-c", _LAUNCHER, *command], capture_output=True, text=True)
    if result.returncode:
        sys.exit(f"{' '.join(command)} exited with status {result.returncode}:\n{result.stderr}")
    duration_s, peak_memory_kb = map(float, result.stdout.split())
    return CommandUsage(duration_s, peak_memory_kb / 1000)
