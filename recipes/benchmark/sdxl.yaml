# SDXL at AMDiffusionBenchmark's settings, which are for eight GPUs.
#   reelfeed sweep recipes/benchmark/sdxl.yaml --processes 8

data: "synthetic:"
model: random:sdxl
height: 1024
width: 1024

method: full
precision: bf16
sharding: hybrid
recompute: 0

steps: 200
batch_size: 20
drop_last: true
seed: 42
learning_rate: 1e-5
max_grad_norm: 0

save: false
eval_samples: 0
