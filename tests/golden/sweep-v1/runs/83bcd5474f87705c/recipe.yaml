save: false
eval_samples: 0
data: 'synthetic:'
model: tiny:wan2.1-t2v
resolution:
- 32
frames:
- 1
steps: 3
batch_size: 1
synthetic_samples: 100000
output: /tmp/tmp8xw8o74_/sweep/runs/83bcd5474f87705c/train
