# Default parameters of the lidar_seg node. docs/node.md lists which of them can change at run time.
# ROS requires one type in a list: write [0.0, 0.5, 1.0], not [0, 0.5, 1].
/**:
  ros__parameters:
    autostart: true     # false: a lifecycle manager configures and activates the node
    model: ""           # default, simulated or the path of a model file; empty for default
    backend: auto       # auto, numba, triton or spconv
    device: auto        # auto, cpu, cuda or cuda:N
    beam_layout: auto   # auto, none, a sensor name such as VLP-16, a beam table file, or a list of elevations in degrees

    up: auto            # or [x, y, z]: the direction against gravity, in the cloud's frame
    origin: auto        # or [x, y, z]: the sensor's position in the cloud's frame
    base_frame: ""      # a TF frame whose z axis is up, such as base_link
    min_range: auto     # or the range in meters below which a return gets no label
    ego_box: none       # or [xmin, ymin, zmin, xmax, ymax, zmax]: the robot's body, in the cloud's frame

    temporal: true      # use earlier scans of the same frame_id
    fixed_frame: ""     # poses from TF, in a frame such as odom
    odometry_topic: ""  # poses from a nav_msgs/Odometry topic; with neither, built-in odometry

    step_height: 0.09   # meters; a ground point that is higher above its surroundings stays in ~/filtered
    filter_classes: [road, parking, sidewalk, other-ground, terrain]  # the classes that ~/filtered excludes
    kept_only: false    # restrict ~/labeled to the points that were network input
    adapt: false        # adapt the model to this sensor in the background
    deadline_ms: 100    # a higher latency counts as a deadline miss in /diagnostics
