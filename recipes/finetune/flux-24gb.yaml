# A LoRA for FLUX.1-dev, meant for one GPU of 24 GB.
#   reelfeed train photos/ --config recipes/finetune/flux-24gb.yaml --output runs/flux

model: flux-dev
resolution: 1024

lora_rank: 16
steps: 2000
batch_size: 1
learning_rate: 1e-4
lr_warmup_steps: 100
timesteps: logit-normal

# These two need torchao. Add offload_blocks if memory runs out.
fp8_base: true
optimizer: adamw-8bit
