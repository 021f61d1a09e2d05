# The shipped model `simulated`. It trains on no data set, so no data set's license applies to its weights.
#   lidar-seg train train/simulated.yaml

classes: street21

voxel_size: 0.2
min_range: 1.0
most_beams: 64
closest_beam_gap: 0.4

stem_width: 16
down_widths: [16, 32, 32, 48, 48]
down_blocks: [1, 1, 1, 1, 1]
up_widths: [48, 32, 32, 16, 16]
up_blocks: [1, 1, 1, 0, 0]

simulated: 1
indoor: 0.05
instance_mixing: false  # a town already has rare classes, and in plausible positions
slice_swap: 0.15
precipitation: 0.06
voxel_filter: 0.05

# Optimization
steps: 14000
scans_per_step: 3
learning_rate: 0.006
weight_decay: 0.08
class_balance: 0.3
lovasz_weight: 1
seed: 0
ema_decay: 0.999
