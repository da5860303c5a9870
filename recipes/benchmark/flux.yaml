# FLUX.1-dev at AMDiffusionBenchmark's settings, which are for eight GPUs.
#   reelfeed sweep recipes/benchmark/flux.yaml --processes 8

data: "synthetic:"
model: random:flux-dev
height: 512
width: 512

method: full
precision: bf16
sharding: hybrid
recompute: 0

steps: 100
batch_size: 10
drop_last: true
seed: 42
learning_rate: 1e-5
max_grad_norm: 0
shift: 3

save: false
eval_samples: 0
