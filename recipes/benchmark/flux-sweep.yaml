# AMDiffusionBenchmark's stock sweep: FLUX.1-dev, with and without compilation, at three batch sizes.
#   reelfeed sweep recipes/benchmark/flux-sweep.yaml

data: "synthetic:"
model: random:flux-dev
height: 512
width: 512

method: full
precision: bf16
processes: 8
sharding: hybrid
recompute: 0

steps: 20
drop_last: true
seed: 42
learning_rate: 1e-5
max_grad_norm: 0
shift: 3

axes:
  compile: [false, true]
  batch_size: [1, 10, 17]
