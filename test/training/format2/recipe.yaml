# Release 0.3.0 wrote model.checkpoint.safetensors after 3 steps of this recipe, with the keys visitors and taken_back.
datasets: [semantickitti]
start_from: ../format1/model.checkpoint.safetensors
instance_mixing: false
initial_model_weight: 0.25
steps: 6
scans_per_step: 2
learning_rate: 0.005
weight_decay: 0.08
class_balance: 0.3
