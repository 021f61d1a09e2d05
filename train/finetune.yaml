# The shipped model, fine-tuned on your own labeled scans. Copy this file; paths in it are relative to its directory.
#   lidar-seg train finetune.yaml --data DIR

start_from: default  # or simulated, or a model file. It supplies the architecture and the preprocessing.
datasets: [mine]     # directories under --data, or absolute paths
classes: street21    # or a YAML file of your own classes

# Mostly as your sensor sees the scans
point_drop: 0.1
row_drop: 0.1
other_layout: 0

# Against forgetting: rehearsal on simulated scenes, frozen statistics, and weight interpolation with start_from.
# Simulated points have SemanticKITTI's ids. If your class set uses those ids otherwise, remove the next four keys.
simulated: 0.4
indoor: 0.1
simulated_debris: 2
precipitation: 0.05
freeze_batch_norm: true
initial_model_weight: 0.4

steps: 1000
scans_per_step: 4
learning_rate: 0.001
weight_decay: 0
class_balance: 0.3
lovasz_weight: 1

# The simulated scenes show more of these classes than a street has
class_offsets: {person: -1, bicycle: -1, motorcycle: -1, bicyclist: -1, motorcyclist: -1}
