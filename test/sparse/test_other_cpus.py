"""The Numba kernels, compiled for other instruction sets."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from lidar_seg_ros.common.jit import get_target_features
from lidar_seg_ros.sparse.numba_backend.cpu_features import HAS_BF16, INT8_INTRINSIC

AVX2 = "+avx2,+fma"
AVX512 = f"{AVX2},+avx512f,+avx512bw,+avx512vl"

# Compiles the microkernels to assembly for a CPU that this one cannot stand in for.
CROSS_COMPILE_PROGRAM = """
import sys
from unittest import mock
from llvmlite import binding, ir
triple, features = sys.argv[1:]
with mock.patch("lidar_seg_ros.common.jit.get_target_features", return_value=features.split(",")):
    from lidar_seg_ros.sparse.numba_backend import microkernels
module = ir.Module()
signature = ir.FunctionType(ir.VoidType(), [microkernels.F32.as_pointer()] * 4 + [microkernels.I64] * 6)
for emitter in [microkernels._Int8Emitter] + [microkernels._Bfloat16Emitter] * ("bf16" in features):
    function = ir.Function(module, signature, emitter.__name__)
    builder = ir.IRBuilder(function.append_basic_block())
    microkernels._emit_products(emitter(builder), 1, *function.args)
    builder.ret_void()
binding.initialize_all_targets()
binding.initialize_all_asmprinters()
machine = binding.Target.from_triple(triple).create_target_machine(features=features)
print(machine.emit_assembly(binding.parse_assembly(str(module))))
"""


def run_python(*arguments, **environment):
    result = subprocess.run([sys.executable, *arguments], env=os.environ | environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return result.stdout.strip()


def test_host_kernels_match_numpy_on_three_threads():
    output = run_python(Path(__file__).with_name("numpy_check.py"), NUMBA_NUM_THREADS="3")
    assert output == f"passed: int8 {INT8_INTRINSIC or 'none'}, bfloat16 {HAS_BF16}"


@pytest.mark.parametrize(
    ("features", "expected"),
    [
        pytest.param("", "none", id="generic"),
        pytest.param(AVX2, "llvm.x86.avx2.pmadd.ub.sw", id="avx2"),
        pytest.param(f"{AVX2},+avxvnni", "llvm.x86.avx512.vpdpbusd.256", id="avx-vnni"),
        pytest.param(AVX512, "llvm.x86.avx512.pmaddubs.w.512", id="avx512"),
    ],
)
def test_kernels_match_numpy(features, expected):
    if missing := set(features.split(",")) - {"", *get_target_features()}:
        pytest.skip(f"this CPU lacks {', '.join(sorted(missing))}")
    if expected == INT8_INTRINSIC:
        pytest.skip("these are the host's kernels")
    # Numba keeps the kernels of each CPU apart in its cache.
    output = run_python(
        Path(__file__).with_name("numpy_check.py"), NUMBA_CPU_NAME="generic", NUMBA_CPU_FEATURES=features
    )
    assert output == f"passed: int8 {expected}, bfloat16 False"


@pytest.mark.parametrize(
    ("triple", "features", "instructions"),
    [
        pytest.param("aarch64-linux-gnu", "+neon,+dotprod", ["sdot"], id="arm-dot-product"),
        pytest.param("x86_64-linux-gnu", f"{AVX2},+avxvnni", ["{vex}\tvpdpbusd"], id="avx-vnni"),
        pytest.param(
            "x86_64-linux-gnu", f"{AVX512},+avx512vnni,+avx512bf16", ["vpdpbusd", "vdpbf16ps"], id="avx512-vnni"
        ),
    ],
)
def test_microkernels_compile_to_dot_product_instructions(triple, features, instructions):
    assembly = run_python("-c", CROSS_COMPILE_PROGRAM, triple, features)
    assert all(f"\t{instruction}\t" in assembly for instruction in instructions)
