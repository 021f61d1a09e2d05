"""Input that exceeds a documented limit is rejected before memory is allocated for it."""

import subprocess
import sys

MEMORY_LIMITED_PROGRAM = """
import re, resource, sys
import lidar_seg_ros.cli.segment
from lidar_seg_ros.cli.main import main
used_bytes = int(re.search(r"VmData:\\s*(\\d+)", open("/proc/self/status").read())[1]) << 10
resource.setrlimit(resource.RLIMIT_DATA, (used_bytes + (1 << 30),) * 2)
for arguments in sys.argv[1:]:
    assert main(["segment", *arguments.split(), "-o", "out.pcd", "--device", "cpu"]) == 1
"""


def test_segment_rejects_oversized_files_under_memory_limit(tmp_path):
    for name in ("huge.bin", "huge.safetensors"):
        with (tmp_path / name).open("wb") as file:
            file.truncate(8 << 30)
    (tmp_path / "huge.pcd").write_text(
        f"FIELDS x y z\nSIZE 4 4 4\nTYPE F F F\nWIDTH {10**12}\nPOINTS {10**12}\nDATA binary\n"
    )
    cases = "huge.bin", "huge.pcd", "huge.bin --model huge.safetensors"
    process = subprocess.run(
        [sys.executable, "-c", MEMORY_LIMITED_PROGRAM, *cases], cwd=tmp_path, capture_output=True, text=True
    )
    assert process.returncode == 0, process.stderr
    assert process.stderr.count("16,777,216 points") == 2
    assert process.stderr.count("2 GiB") == 1
