import signal
import sys
import time

import pytest
import torch

from lidar_seg_ros.cli.main import run_with_exit_code
from lidar_seg_ros.common.signals import raise_interrupt
from lidar_seg_ros.model.serialization import load_model


def test_raise_interrupt_defers_until_import_ends(tmp_path, monkeypatch):
    (tmp_path / "raises_sigint.py").write_text(
        "import signal\nsignal.raise_signal(signal.SIGINT)\nIS_IMPORTED = True\n"
    )
    monkeypatch.syspath_prepend(tmp_path)

    def import_then_sleep():
        __import__("raises_sigint")
        time.sleep(60)

    previous_handler = signal.signal(signal.SIGINT, raise_interrupt)
    try:
        with pytest.raises(KeyboardInterrupt):
            import_then_sleep()
    finally:
        signal.signal(signal.SIGINT, previous_handler)
    assert sys.modules.pop("raises_sigint").IS_IMPORTED


def test_run_with_exit_code_restores_interrupt_converted_by_torch(monkeypatch, capsys):
    original_get_item = torch.UntypedStorage.__getitem__

    def get_item_with_sigint(storage, index):
        if not isinstance(index, slice):
            signal.raise_signal(signal.SIGINT)
        return original_get_item(storage, index)

    monkeypatch.setattr(torch.UntypedStorage, "__getitem__", get_item_with_sigint)
    assert run_with_exit_code(lambda: load_model(None), "lidar-seg") == 130
    assert capsys.readouterr().err == "lidar-seg: interrupted\n"


def test_run_with_exit_code_resets_stop_request(tmp_path):
    assert run_with_exit_code(lambda: signal.raise_signal(signal.SIGINT), "lidar-seg") == 130
    (tmp_path / "bad.safetensors").write_text("no model")
    assert run_with_exit_code(lambda: load_model(tmp_path / "bad.safetensors"), "lidar-seg") == 1


def test_sighup_runs_cleanup_even_if_repeated():
    completed_steps = []

    def raise_sighup_twice():
        try:
            signal.raise_signal(signal.SIGHUP)
            completed_steps.append("work")
        finally:
            signal.raise_signal(signal.SIGHUP)
            completed_steps.append("cleanup")

    previous_handler = signal.signal(signal.SIGHUP, signal.SIG_DFL)
    try:
        assert run_with_exit_code(raise_sighup_twice, "lidar-seg") == 130
    finally:
        signal.signal(signal.SIGHUP, previous_handler)
    assert completed_steps == ["cleanup"]


def test_sighup_remains_ignored_under_nohup():
    previous_handler = signal.signal(signal.SIGHUP, signal.SIG_IGN)
    try:
        assert run_with_exit_code(lambda: signal.raise_signal(signal.SIGHUP), "lidar-seg") == 0
    finally:
        signal.signal(signal.SIGHUP, previous_handler)
