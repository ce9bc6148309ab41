id: mnist_linear_datamodeling
description: LeNet on 2,000 MNIST images, retrained four times on each of 48 halves.
task: linear_datamodeling
task_args:
  seeds: 4
  measurement: margin
  subsets: 48
  alpha: 0.5
  correlation: spearman
  ensemble: 0
  keep_checkpoints: false
  sealed_subsets: 0
seed: 42
model:
  name: lenet
  args:
    num_outputs: 10
training:
  optimizer: adam
  lr: 0.005
  scheduler: linear
  epochs: 12
  batch_size: 64
  num_checkpoints: 4
  optimizer_kwargs: {}
  scheduler_kwargs: {}
train_dataset:
  source: ylecun/mnist
  split: train
  offset: 0
  limit: 2000
  transforms:
  - normalize:
      mean: 0.5
      std: 0.5
eval_dataset:
  source: ylecun/mnist
  split: test
  offset: 0
  limit: 2500
  transforms:
  - normalize:
      mean: 0.5
      std: 0.5
explanations_group: mnist_lenet
auto_build: true
