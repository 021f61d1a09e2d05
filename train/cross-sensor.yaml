# Our recipe for a model that is to work on sensors that it has never seen. docs/study.md has its scores.

datasets: [semantickitti]
classes: semantickitti19

features: shape
point_drop: 0.05
row_drop: 0.1
other_layout: 0.1
rig: 0.35
scan_pattern: 0.25
pasted_objects: 8
instance_mixing: true
slice_swap: 0.5
distortions: true

# The same in all of the study's recipes
voxel_size: 0.2
min_range: 1.0
most_beams: 64
closest_beam_gap: 0.4
stem_width: 16
down_widths: [16, 32, 32, 48, 48]
down_blocks: [1, 1, 1, 1, 1]
up_widths: [48, 32, 32, 16, 16]
up_blocks: [1, 1, 1, 0, 0]
sectors: true
steps: 8000
scans_per_step: 4
learning_rate: 0.005
weight_decay: 0.08
class_balance: 0.3
lovasz_weight: 1
