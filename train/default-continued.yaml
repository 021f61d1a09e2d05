# The shipped model `default`: an earlier one, trained further on the data of default.yaml. The commit below has
# that model, and its recipe under this file's name.
#   git show 3fcfdc6:lidar_seg_ros/model/default.safetensors > train/default-initial.safetensors
#   lidar-seg train train/default-continued.yaml --data DIR

# Directories under --data, or absolute paths. They are drawn from in turn, so a repeat is a weight.
datasets: [kitti_object, nuscenes, semantickitti, kitti_object, nuscenes, kitti_object, semantickitti,
           kitti_object, nuscenes, kitti_object, semantickitti_extra]
classes: street21

# Preprocessing, which the model file carries along
voxel_size: 0.2        # meters
min_range: 1.0         # nearer returns are taken for the sensor's mount
most_beams: 64         # the densest training scans: how many beams,
closest_beam_gap: 0.4  # and how many degrees apart. `beam_layout: auto` thins to this.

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
start_from: default-initial.safetensors
steps: 11000
scans_per_step: 4   # a sector of each
learning_rate: 0.002
weight_decay: 0.08
class_balance: 0.3  # a class weighs its frequency to the minus this
lovasz_weight: 1
seed: 1
ema_decay: 0.999
initial_model_weight: 0.5

# Training shows more of these classes than a street has, and class_balance weights them up too.
# The interpolation adds half of the initial model's offset of -1.
class_offsets: {person: -0.5, bicycle: -0.5, motorcycle: -0.5, bicyclist: -0.5, motorcyclist: -0.5}
temperature: 0.9  # real scans are easier than the augmented ones, so the model would be underconfident
