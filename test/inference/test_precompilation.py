import subprocess
import sys
import threading

from lidar_seg_ros.inference import precompilation


def test_precompilation_process_compiles_every_stage_without_torch():
    program = f"import sys; sys.modules['torch'] = None; import {precompilation.__name__} as module; module.main()"
    result = subprocess.run([sys.executable, "-c", program, *precompilation._STAGES], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr


def test_start_precompilation_divides_stages_between_other_threads(monkeypatch, caplog):
    processes = []

    class RecordedProcess(subprocess.Popen):
        def __init__(self, *arguments, **options):
            super().__init__(*arguments, **options)
            processes.append(self)

    monkeypatch.setattr(subprocess, "Popen", RecordedProcess)
    monkeypatch.setattr(precompilation, "get_thread_count", lambda: 3)
    monkeypatch.setattr(precompilation, "_started", threading.Event())
    for is_cold in (False, True, True):
        monkeypatch.setattr(precompilation, "is_cache_cold", lambda is_cold=is_cold: is_cold)
        precompilation.start_precompilation(includes_convolution=True)
        assert len(processes) == 2 * is_cold
        assert ("compiling the kernels" in caplog.text) == is_cold
    assert [process.wait() for process in processes] == [0, 0]
    assert sorted(stage for process in processes for stage in process.args[3:]) == sorted(precompilation._STAGES)
