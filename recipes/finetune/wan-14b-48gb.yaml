# A LoRA for Wan 2.1 14B, on one GPU of 48 GB.
#   reelfeed train footage/ --config recipes/finetune/wan-14b-48gb.yaml --output runs/wan-14b

model: Wan-AI/Wan2.1-T2V-14B-Diffusers
fit: 48  # Chooses recomputation, offloading and fp8. Add --dry-run to see its choice.
resolution: 632  # The area of 832x480. Each file keeps its own aspect.
frames: [1, 33, 81]
clips: chunks

lora_rank: 32
steps: 2000
batch_size: 1
learning_rate: 1e-4
lr_warmup_steps: 100
timesteps: logit-normal
caption_dropout: 0.1
