id: cifar2_diffusion_lds
description: >-
  D-TRAK's recipe for CIFAR-2 (Zheng et al., 2024): a DDPM of 5,000 automobiles and horses,
  retrained three times on each of 64 halves. Its rows and subsets are not the paper's own.
task: linear_datamodeling
task_args: {subsets: 64, alpha: 0.5, seeds: 3}
seed: 42
model:
  name: unet2d
  args:
    sample_size: 32
    block_out_channels: [128, 256, 256, 256]
    down_block_types: [DownBlock2D, AttnDownBlock2D, DownBlock2D, DownBlock2D]
    up_block_types: [UpBlock2D, UpBlock2D, AttnUpBlock2D, UpBlock2D]
    attention_head_dim: null
    downsample_padding: 0
    flip_sin_to_cos: false
    freq_shift: 1
    norm_eps: 1.0e-6
    dropout: 0.1
objective: {name: diffusion, args: {draws: 3000}}
training:
  optimizer: adamw
  optimizer_kwargs: {betas: [0.95, 0.999], weight_decay: 1.0e-6}
  lr: 1.0e-4
  scheduler: cosine
  scheduler_kwargs: {interval: step}
  warmup: 0.1
  epochs: 200
  batch_size: 128
  max_grad_norm: 1.0
  augmentation: {flip: true}
train_dataset:
  source: uoft-cs/cifar10
  split: train
  classes: [1, 7]
  limit: 5000
  transforms: [{normalize: {mean: 0.5, std: 0.5}}]
eval_dataset:
  source: uoft-cs/cifar10
  split: test
  classes: [1, 7]
  limit: 1000
  transforms: [{normalize: {mean: 0.5, std: 0.5}}]
auto_build: false
