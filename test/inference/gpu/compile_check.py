"""Compiles every Triton kernel for a GPU that need not be present, with its actual arguments.

usage: compile_check.py ARCHITECTURE [RECIPE]     as in 87 for sm_87

The pipeline runs on torch's meta device, whose tensors have no values. So it fails here if it ever
reads one on the host, or takes a shape from one, either of which would break a CUDA graph.
"""

import ast
import sys
from pathlib import Path

import torch
import triton
from torch.utils._python_dispatch import TorchDispatchMode
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource, make_backend
from triton.runtime.jit import JITFunction, create_function_from_signature

import lidar_seg_ros
from lidar_seg_ros.common.config import read_yaml
from lidar_seg_ros.inference.gpu.pipeline import GRAPH_CAPACITIES, CudaGraphPipeline
from lidar_seg_ros.model.network import FusedNetwork
from lidar_seg_ros.model.serialization import SHIPPED_MODEL, load_model
from lidar_seg_ros.sparse.backend import ConvSpec, ConvType
from lidar_seg_ros.sparse.triton_backend.backend import TritonBackend
from lidar_seg_ros.sparse.triton_backend.kernel_map import build_neighbor_tables
from lidar_seg_ros.training.recipe import Recipe

TARGET = GPUTarget("cuda", int(sys.argv[1]), 32)
SHARED_MEMORY = {75: 64 << 10}.get(TARGET.arch, 99 << 10)
compiler = make_backend(TARGET)
compiled = {}


def compile_without_launch(function, *arguments, grid, warmup, **options):
    bound = create_function_from_signature(function.signature, function.params, compiler)(*arguments, **options)
    settings, *source = function._pack_args(compiler, options, *bound)
    key = function.__name__, str(bound[1])
    if key not in compiled:
        compiled[key] = binary = triton.compile(ASTSource(function, *source), TARGET, settings.__dict__)
        assert binary.asm["cubin"]
        assert binary.metadata.shared <= SHARED_MEMORY, key


class NoHostTensors(TorchDispatchMode):
    def __torch_dispatch__(self, operation, types, arguments=(), options=None):
        tensors = [value for value in torch.utils._pytree.tree_leaves((arguments, options)) if torch.is_tensor(value)]
        assert all(tensor.is_meta for tensor in tensors), f"{operation} would upload something in the graph"
        return operation(*arguments, **options or {})


JITFunction.run = compile_without_launch
backend = TritonBackend(torch.device("meta"))
config = load_model(SHIPPED_MODEL).config
if sys.argv[2:]:
    config = read_yaml(Path(sys.argv[2]), Recipe).build_model_config()
network = FusedNetwork(config.build_network(), backend)
pipeline = CudaGraphPipeline(network, config.preprocessing.voxel_size)
variant_counts = set()
for capacity in (GRAPH_CAPACITIES[0], 4_000_000):
    with NoHostTensors():
        pipeline.run_on_device(
            torch.empty((capacity, 3), device="meta"), torch.empty(1, dtype=torch.int32, device="meta")
        )
    variant_counts.add(len(compiled))
assert len(variant_counts) == 1, "a scan of another size would wait for the compiler"

tables = build_neighbor_tables(torch.empty(512, dtype=torch.int64, device="meta"), 1)
for in_channels, out_channels, dtype in ((8, 19, torch.float32), (64, 128, torch.float32), (64, 128, torch.float16)):
    x = torch.empty(512, in_channels, dtype=dtype, device="meta", requires_grad=True)
    weight = torch.empty(27, in_channels, out_channels, device="meta", requires_grad=True)
    backend.convolve(tables, ConvSpec(ConvType.SUBMANIFOLD, 0), (x,), weight).sum().backward()

launched = {
    call.args[0].id
    for path in Path(lidar_seg_ros.__file__).parent.rglob("*.py")
    for call in ast.walk(ast.parse(path.read_text()))
    if isinstance(call, ast.Call) and getattr(call.func, "id", "") in ("launch_kernel", "launch_elementwise")
}
assert launched - {"kernel"} == {name for name, _ in compiled}
print(f"compiled every kernel: {len(compiled)} variants")
