"""lidar-seg train"""

from argparse import Namespace
from pathlib import Path

from lidar_seg_ros.common.distributed import is_main_process, join_process_group
from lidar_seg_ros.sparse.factory import create_backend
from lidar_seg_ros.training.loop import train_model
from lidar_seg_ros.training.recipe import load_recipe
from lidar_seg_ros.training.trainer import check_backend_trainable


def run(arguments: Namespace) -> None:
    recipe = load_recipe(arguments.recipe)
    output = arguments.output or Path("runs") / f"{arguments.recipe.stem}.safetensors"
    with join_process_group(create_backend(arguments.backend, arguments.device).device) as device:
        backend = create_backend(arguments.backend, device)
        check_backend_trainable(backend)
        train_model(recipe, arguments.data, output, backend)
        if is_main_process():
            print(f"wrote {output}")
