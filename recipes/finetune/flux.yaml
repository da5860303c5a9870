# A LoRA for FLUX.1-dev at two sizes. Its frozen weights alone take 24 GB: add --fit auto on a small GPU.
#   reelfeed train photos/ --config recipes/finetune/flux.yaml --output runs/flux

model: flux-dev
resolution: [512, 1024]  # Each image is seen at both areas, in its own aspect.

lora_rank: 16
steps: 2000
batch_tokens: 4096  # One large image, or four small ones.
learning_rate: 1e-4
lr_warmup_steps: 100
timesteps: logit-normal
