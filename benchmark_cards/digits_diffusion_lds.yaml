id: digits_diffusion_lds
description: >-
  A diffusion model of 600 8×8 digits, retrained three times on each of 48 halves.
task: linear_datamodeling
task_args: {subsets: 48, alpha: 0.5, seeds: 3}
seed: 42
model: {name: denoiser, args: {in_features: 64, hidden: [128, 128]}}
objective: diffusion
training: {optimizer: adam, lr: 0.005, scheduler: linear, epochs: 100, batch_size: 100, num_checkpoints: 4}
train_dataset: {source: "builtin:digits", split: train, limit: 600, transforms: [{normalize: {mean: 0.5, std: 0.5}}]}
eval_dataset: {source: "builtin:digits", split: test, limit: 250, transforms: [{normalize: {mean: 0.5, std: 0.5}}]}
explanations_group: digits_denoiser
