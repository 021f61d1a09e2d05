"""The arguments of train."""

from pathlib import Path

from lidar_seg_ros.cli.arguments.common import AddCommand, add_backend_options


def add_commands(add_command: AddCommand) -> None:
    train = add_command("train", "train a model from a recipe")
    train.add_argument("recipe", type=Path, help="a YAML file such as train/default.yaml")
    train.add_argument(
        "--data", type=Path, default=Path("data"), help="the directory of the recipe's data sets (default: data)"
    )
    train.add_argument("-o", "--output", type=Path, help="a new model file (default: runs/RECIPE.safetensors)")
    add_backend_options(train)
