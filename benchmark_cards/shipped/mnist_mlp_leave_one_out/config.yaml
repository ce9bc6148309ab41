id: mnist_mlp_leave_one_out
description: A smooth MLP on 2,000 MNIST images at 14×14, whose run is repeated without
  each of 300 rows.
task: leave_one_out
task_args:
  seeds: 1
  run: fixed
  rows: 300
  sealed_rows: 0
seed: 42
model:
  name: mlp
  args:
    in_features: 196
    hidden:
    - 32
    num_outputs: 10
    activation: gelu
training:
  optimizer: sgd
  lr: 0.1
  scheduler: linear
  epochs: 8
  batch_size: 100
  num_checkpoints: 4
  optimizer_kwargs:
    momentum: 0.9
  scheduler_kwargs: {}
train_dataset:
  source: ylecun/mnist
  split: train
  offset: 0
  limit: 2000
  transforms:
  - resize: 14
  - normalize:
      mean: 0.13
      std: 0.3
eval_dataset:
  source: ylecun/mnist
  split: test
  offset: 0
  limit: 500
  transforms:
  - resize: 14
  - normalize:
      mean: 0.13
      std: 0.3
auto_build: true
