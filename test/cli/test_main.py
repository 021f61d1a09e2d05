import logging
import subprocess
import sys
import warnings

import pytest

from lidar_seg_ros.cli.main import main, run_with_exit_code
from lidar_seg_ros.training.adaptation import DEFAULT_STEP_COUNT


def test_build_parser_imports_neither_torch_nor_numpy():
    program = "import sys, lidar_seg_ros.cli.main as m; m.build_parser(); print({'torch', 'numpy'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", program], text=True).strip() == "set()"


def test_adapt_help_states_default_step_count(capsys):
    with pytest.raises(SystemExit):
        main(["adapt", "--help"])
    assert f"step count (default: {DEFAULT_STEP_COUNT})" in " ".join(capsys.readouterr().out.split())


@pytest.mark.parametrize("emit_warning", [logging.getLogger("lidar_seg_ros.io").warning, warnings.warn])
def test_run_with_exit_code_prints_each_warning_once(capsys, emit_warning):
    for _ in range(2):
        assert run_with_exit_code(lambda: emit_warning("100% invalid"), "lidar-seg") == 0
        assert capsys.readouterr().err == "lidar-seg: warning: 100% invalid\n"


def test_run_with_exit_code_counts_repeated_warnings(capsys):
    def log_warnings():
        for index in range(100):
            logging.getLogger("lidar_seg_ros.io").warning("skipped /a\x1b scan %d", index)

    run_with_exit_code(log_warnings, "lidar-seg")
    lines = capsys.readouterr().err.splitlines()
    assert lines[3:] == [r"lidar-seg: warning: 97 more like this, the last: skipped /a\x1b scan 99"]
