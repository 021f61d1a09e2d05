# MinkUNet34, the field's usual large network: for a GPU and the full data sets, and for the benchmarks.
# The study's full setting takes its network and schedule from here. We have not trained it to the end.

datasets: [semantickitti]

voxel_size: 0.05
min_range: 1.0
most_beams: 64
closest_beam_gap: 0.4

stem_width: 32
down_widths: [32, 64, 128, 256]
down_blocks: [2, 3, 4, 6]
up_widths: [256, 128, 96, 96]
up_blocks: [2, 2, 2, 2]

sectors: false
steps: 100000
scans_per_step: 4
learning_rate: 0.002
weight_decay: 0.08
class_balance: 0.3
lovasz_weight: 1
seed: 0
