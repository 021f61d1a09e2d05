# model.checkpoint.safetensors is this recipe's, in model format 1, after 3 steps on the tests' simulated street.
datasets: [semantickitti]
voxel_size: 0.2
min_range: 1.0
most_beams: 64
closest_beam_gap: 0.4
stem_width: 2
down_widths: [2]
down_blocks: [1]
up_widths: [2]
up_blocks: [0]
steps: 6
scans_per_step: 2
learning_rate: 0.005
weight_decay: 0.08
class_balance: 0.3
