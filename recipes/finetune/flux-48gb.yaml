# A LoRA for FLUX.1-dev, on one GPU of 48 GB.
#   reelfeed train photos/ --config recipes/finetune/flux-48gb.yaml --output runs/flux

model: flux-dev
fit: 48  # Chooses recomputation, offloading and fp8. Add --dry-run to see its choice.
resolution: 1024

lora_rank: 16
steps: 2000
batch_size: 1
learning_rate: 1e-4
lr_warmup_steps: 100
timesteps: logit-normal
