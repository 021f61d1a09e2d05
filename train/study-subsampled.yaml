# The study's method: study-plain.yaml, with 30% of the sequences thinned to 32 beams and 30% to 16.

datasets: [semantickitti]
classes: complete10

features: raw
sequence_layouts: {none: 0.4, HDL-32E: 0.3, VLP-16: 0.3}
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
