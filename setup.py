from glob import glob

from setuptools import find_packages, setup

NAME = "lidar_seg_ros"

setup(
    name=NAME,
    version="0.4.0",
    description="A class for every LiDAR point, live in ROS 2 or in a bag.",
    license="Apache-2.0 AND CC-BY-NC-SA-4.0",  # the code, and the shipped weights
    python_requires=">=3.10",  # the node runs in the Python of its ROS 2, and Humble has 3.10
    packages=find_packages(include=[NAME, f"{NAME}.*"]),
    package_data={"": ["*.safetensors", "*.xml", "*.yaml", "*.html", "class_sets/*.yaml", "py.typed"]},
    data_files=[
        ("share/ament_index/resource_index/packages", [f"resource/{NAME}"]),
        (f"share/{NAME}", ["package.xml"]),
        (f"share/{NAME}/launch", glob("launch/*.launch.py")),
        (f"share/{NAME}/config", glob("config/*")),
    ],
    install_requires=[
        "jinja2>=3",
        "laspy[lazrs]>=2.5",
        "mcap>=1.2",
        "numba>=0.61",
        "numpy>=1.26",
        "pillow>=10.1",
        "pydantic>=2.5",
        "python-neo-lzf>=0.3.5",
        "pyyaml",
        "rosbags>=0.11.6",  # earlier versions abort on a truncated message and drop the QoS of an MCAP file
        "ruamel.yaml>=0.17.21",
        "safetensors>=0.4",
        "scipy>=1.11",
        'small_gicp>=1.0.1; python_version < "3.15"',
        'small_gicp==1.0.0; python_version >= "3.15"',  # the only release with a wheel for it
        "tabulate>=0.9",
        "tensorboard>=2.16",
        "torch>=2.4",
        "tqdm",
        "zstandard>=0.20",
        # The node's environment includes the system's packages, and these replace the ones that break it.
        "coverage>=7.6.1",  # Numba imports coverage if it is installed, and fails with an earlier version
        "packaging>=24",  # for the setuptools that torch installs; Ubuntu 22.04 has 21.3
        'setuptools<80; python_version < "3.13"',  # for colcon, in the Pythons of Humble, Jazzy and Kilted
    ],
    extras_require={
        "rerun": ["rerun-sdk>=0.24"],
        "spconv": ["spconv>=2.3.8"],
        "spconv-cuda": ["spconv-cu126>=2.3.8"],
        "test": ["hypothesis", "pypcd4>=1.4", "pytest>=8"],
    },
    entry_points={
        "console_scripts": [
            f"lidar-seg = {NAME}.cli.main:main",
            f"seg_node = {NAME}.ros.node:main",
            f"bag_player = {NAME}.ros.bag_player:main",
            f"rviz_launcher = {NAME}.ros.rviz_launcher:main",
        ],
    },
    zip_safe=False,
)
