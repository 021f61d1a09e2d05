# The study's baseline, as far as it states one: coordinates and intensity in the sensor's frame, and scans that are
# only turned, mirrored and scaled. reproduce.py sets `datasets`, `classes` and `seed` for each run.

datasets: [semantickitti]
classes: complete10

features: raw
point_drop: 0
row_drop: 0
other_layout: 0
instance_mixing: false
distortions: false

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
