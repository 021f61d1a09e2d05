"""Starts the lidar_seg node and, optionally, a bag player and RViz."""

from pathlib import Path

from ament_index_python.packages import get_package_share_directory
from launch.actions import DeclareLaunchArgument, OpaqueFunction, Shutdown
from launch.conditions import IfCondition
from launch_ros.actions import Node
from launch_ros.substitutions import ExecutableInPackage

from launch import LaunchContext, LaunchDescription

PACKAGE = "lidar_seg_ros"
CONFIG_DIRECTORY = Path(get_package_share_directory(PACKAGE)) / "config"
PARAMETER_ARGUMENTS = {  # name: description
    "model": "default, simulated or the path of a model file.",
    "device": "auto, cpu, cuda or cuda:N.",
    "beam_layout": "auto, none, a sensor name, a beam table file or [degrees].",
    "up": "auto or [x, y, z]: the direction against gravity, in the cloud's frame.",
    "origin": "auto or [x, y, z]: the sensor's position in the cloud's frame.",
    "base_frame": "The TF frame whose z axis is up.",
    "min_range": "auto, or the range in meters below which a return gets no label.",
    "ego_box": "none or [xmin, ymin, zmin, xmax, ymax, zmax]: the robot, in the cloud's frame.",
    "step_height": "The height in meters above which a ground point is an obstacle.",
    "temporal": "true or false: use earlier scans.",
    "fixed_frame": "The TF frame of the poses.",
    "odometry_topic": "The nav_msgs/Odometry topic of the poses.",
}
ARGUMENTS = {  # name: (default value, description)
    "input": ("", "The cloud topic; by default /velodyne_points, or the only cloud topic of the bag."),
    "bag": ("", "The path of a bag to replay."),
    "loop": ("false", "Repeat the bag until interrupted."),
    "rviz": ("false", "Start RViz after the first labeled cloud, with its frame as the fixed frame."),
    "name": ("lidar_seg", "The node's name."),
    "namespace": ("", "The node's namespace."),
    "params_file": (str(CONFIG_DIRECTORY / "seg.yaml"), "The node's parameter file."),
    **{name: ("", f"{description} Overrides params_file.") for name, description in PARAMETER_ARGUMENTS.items()},
}
RVIZ_TOPICS = ("labeled", "filtered", "legend")  # seg.rviz subscribes to these under lidar_seg/


def generate_launch_description() -> LaunchDescription:
    declarations = [
        DeclareLaunchArgument(name, default_value=default_value, description=description)
        for name, (default_value, description) in ARGUMENTS.items()
    ]
    return LaunchDescription([*declarations, OpaqueFunction(function=_create_nodes)])


def _create_nodes(context: LaunchContext) -> list[Node]:
    arguments = {name: context.launch_configurations[name] for name in ARGUMENTS}
    node_name = arguments["name"]
    # By default a replay uses a private topic, so that no other node mistakes it for a live sensor.
    input_topic = arguments["input"] or (f"{node_name}/bag" if arguments["bag"] else "/velodyne_points")
    params_file = Path(arguments["params_file"]).expanduser()
    if not params_file.is_file():  # launch_ros would only warn, and start the node with its defaults
        raise FileNotFoundError(f"params_file must be an existing file, got {params_file}")
    # As ROS parameters, these could be merged into the file's `/**` block, which loses to a block that follows it.
    overrides = [f"--override={name}={arguments[name]}" for name in PARAMETER_ARGUMENTS if arguments[name]]
    common_options = {"package": PACKAGE, "namespace": arguments["namespace"] or None, "output": "screen"}
    nodes = [
        Node(
            executable="seg_node",
            name=node_name,
            parameters=[str(params_file)],
            arguments=overrides,
            remappings=[("~/input", input_topic)],
            on_exit=Shutdown(),
            **common_options,
        )
    ]
    if IfCondition(arguments["rviz"]).evaluate(context):
        rviz_executable = ExecutableInPackage(executable="rviz2", package="rviz2").perform(context)
        nodes.append(
            Node(
                executable="rviz_launcher",
                arguments=[rviz_executable, "-d", str(CONFIG_DIRECTORY / "seg.rviz")],
                remappings=[(f"lidar_seg/{topic}", f"{node_name}/{topic}") for topic in RVIZ_TOPICS],
                **common_options,
            )
        )
    if arguments["bag"]:
        loop_options = ["--loop"] if IfCondition(arguments["loop"]).evaluate(context) else []
        nodes.append(
            Node(
                executable="bag_player",
                name=f"{node_name}_bag_player",
                arguments=[arguments["bag"], input_topic, *loop_options],
                on_exit=lambda event, _: Shutdown() if event.returncode else None,
                **common_options,
            )
        )
    return nodes
