# A LoRA for Wan 2.1 1.3B, from videos and images together.
#   reelfeed train footage/ --config recipes/finetune/wan.yaml --output runs/wan

model: wan2.1-t2v
resolution: 632  # The area of 832x480. Each file keeps its own aspect.
frames: [1, 33, 81]  # Images, and for each video the longest of these that fits.
clips: chunks

lora_rank: 32
steps: 2000
batch_tokens: 32768  # One clip of 81 frames, or about twenty images.
learning_rate: 1e-4
lr_warmup_steps: 100
timesteps: logit-normal
caption_dropout: 0.1
