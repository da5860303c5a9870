save: false
eval_samples: 0
data: 'synthetic:'
model: tiny:wan2.1-t2v
resolution:
- 32
frames:
- 1
steps: 3
batch_size: 2
synthetic_samples: 100000
output: /tmp/tmp8xw8o74_/sweep/runs/b8f77dea52f6711d/train
