# The architecture and data of the model `default`, from random weights. default-continued.yaml made the shipped file.
#   lidar-seg train train/default.yaml --data DIR

# Directories under --data, or absolute paths. They are drawn from in turn, so a repeat is a weight.
datasets: [kitti_object, nuscenes, semantickitti, kitti_object, nuscenes, kitti_object, semantickitti,
           kitti_object, nuscenes, kitti_object, semantickitti_extra]
classes: street21

# Preprocessing, which the model file carries along
voxel_size: 0.2        # meters
min_range: 1.0         # nearer returns are taken for the sensor's mount
most_beams: 64         # the densest training scans: how many beams,
closest_beam_gap: 0.4  # and how many degrees apart. `beam_layout: auto` thins to this.

# The network: narrow at the fine levels, where the voxels are many, and deep for context
stem_width: 16
down_widths: [32, 32, 64, 64, 64]
down_blocks: [1, 1, 1, 1, 1]
up_widths: [64, 64, 32, 32, 16]
up_blocks: [1, 1, 1, 1, 0]

# Other sensors; the remaining third of the real scans keeps its sensor
point_drop: 0.04
row_drop: 0.08
other_layout: 0.15
rig: 0.2
scan_pattern: 0.1
sweeps: 0.06
low_mount: 0.02

# Other streets, obstacles and weather
simulated: 0.2
indoor: 0.15
simulated_objects: 8
simulated_debris: 4
pasted_objects: 4
people_mixing: 0.2
furniture_mixing: 0.3
slice_swap: 0.25
precipitation: 0.08
voxel_filter: 0.05

# Optimization
steps: 60000
scans_per_step: 4   # a sector of each
learning_rate: 0.005
weight_decay: 0.08
class_balance: 0.3  # a class weighs its frequency to the minus this
lovasz_weight: 1
seed: 0
ema_decay: 0.999

# Training shows more of these classes than a street has, and class_balance weights them up too
class_offsets: {person: -1, bicycle: -1, motorcycle: -1, bicyclist: -1, motorcyclist: -1}
