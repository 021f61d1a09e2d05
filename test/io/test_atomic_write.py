import subprocess
import sys

import pytest

from lidar_seg_ros import InputError
from lidar_seg_ros.io.atomic_write import write_atomically


def write_output(path, before_commit):
    with write_atomically(path) as temporary_path:
        temporary_path.write_text("output")
        before_commit()


def test_write_atomically_removes_output_on_interrupt(tmp_path):
    def raise_interrupt():
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        write_output(tmp_path / "out", raise_interrupt)
    assert list(tmp_path.iterdir()) == []


def test_write_atomically_preserves_concurrently_created_file(tmp_path):
    with pytest.raises(InputError, match="already exists"):
        write_output(tmp_path / "out", lambda: (tmp_path / "out").write_text("existing"))
    assert (tmp_path / "out").read_text() == "existing"


def test_write_atomically_removes_temporary_output_only_of_killed_process(tmp_path):
    program = (
        "import pathlib, sys; from lidar_seg_ros.io.atomic_write import write_atomically\n"
        "with write_atomically(pathlib.Path(sys.argv[1])) as path: path.touch(); print(flush=True); input()"
    )
    (tmp_path / ".lidar-seg-notes").mkdir()
    command = [sys.executable, "-c", program, tmp_path / "out"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        process.stdout.readline()
        write_output(tmp_path / "other", lambda: None)
        assert len(list(tmp_path.glob(".lidar-seg-*/out"))) == 1
        process.kill()
    write_output(tmp_path / "out", lambda: None)
    assert sorted(path.name for path in tmp_path.iterdir()) == [".lidar-seg-notes", "other", "out"]
