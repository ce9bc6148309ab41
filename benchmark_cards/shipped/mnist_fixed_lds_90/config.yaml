id: mnist_fixed_lds_90
description: A smooth LeNet on 2,000 MNIST images, whose run is repeated 64 times
  with a tenth of the rows dropped.
task: linear_datamodeling
task_args:
  seeds: 1
  measurement: margin
  run: fixed
  subsets: 64
  alpha: 0.9
  correlation: spearman
  ensemble: 0
  keep_checkpoints: false
  sealed_subsets: 0
seed: 42
model:
  name: lenet
  args:
    num_outputs: 10
    activation: gelu
    pooling: average
training:
  optimizer: adam
  lr: 0.004
  scheduler: linear
  epochs: 6
  batch_size: 50
  num_checkpoints: 3
  optimizer_kwargs:
    eps_root: 1.0e-06
  scheduler_kwargs: {}
train_dataset:
  source: ylecun/mnist
  split: train
  offset: 0
  limit: 2000
  transforms:
  - normalize:
      mean: 0.1307
      std: 0.3081
eval_dataset:
  source: ylecun/mnist
  split: test
  offset: 0
  limit: 500
  transforms:
  - normalize:
      mean: 0.1307
      std: 0.3081
explanations_group: mnist_smooth_lenet
auto_build: true
