id: digits_diffusion_lds
description: A diffusion model of 600 8×8 digits, retrained three times on each of
  48 halves.
task: linear_datamodeling
task_args:
  seeds: 3
  subsets: 48
  alpha: 0.5
  correlation: spearman
  ensemble: 0
  keep_checkpoints: false
  sealed_subsets: 0
seed: 42
model:
  name: denoiser
  args:
    in_features: 64
    hidden:
    - 128
    - 128
objective:
  name: diffusion
  args: {}
training:
  optimizer: adam
  lr: 0.005
  scheduler: linear
  epochs: 100
  batch_size: 100
  num_checkpoints: 4
  optimizer_kwargs: {}
  scheduler_kwargs: {}
train_dataset:
  source: builtin:digits
  split: train
  offset: 0
  limit: 600
  transforms:
  - normalize:
      mean: 0.5
      std: 0.5
eval_dataset:
  source: builtin:digits
  split: test
  offset: 0
  limit: 250
  transforms:
  - normalize:
      mean: 0.5
      std: 0.5
explanations_group: digits_denoiser
auto_build: true
