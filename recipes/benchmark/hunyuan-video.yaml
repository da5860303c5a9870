# HunyuanVideo at AMDiffusionBenchmark's settings, which are for eight GPUs.
#   reelfeed sweep recipes/benchmark/hunyuan-video.yaml --processes 8

data: "synthetic:"
model: random:hunyuan-video
height: 544
width: 960
frames: 9
# For real footage: consecutive frames, and the last one repeated in a short video.
frame_step: 1
short: pad

method: full
precision: bf16
sharding: hybrid
recompute: 0

steps: 100
batch_size: 1
drop_last: true
seed: 42
learning_rate: 1e-5
max_grad_norm: 0
shift: 3

save: false
eval_samples: 0
