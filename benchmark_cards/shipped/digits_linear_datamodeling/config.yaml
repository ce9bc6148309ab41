id: digits_linear_datamodeling
description: An MLP on 1,200 8×8 digits, retrained twice on each of 60 halves.
task: linear_datamodeling
task_args:
  seeds: 2
  measurement: margin
  subsets: 60
  alpha: 0.5
  correlation: spearman
  ensemble: 0
  keep_checkpoints: false
  sealed_subsets: 0
seed: 42
model:
  name: mlp
  args:
    in_features: 64
    hidden:
    - 64
    num_outputs: 10
training:
  optimizer: adam
  lr: 0.02
  scheduler: linear
  epochs: 20
  batch_size: 100
  num_checkpoints: 4
  optimizer_kwargs: {}
  scheduler_kwargs: {}
train_dataset:
  source: builtin:digits
  split: train
  offset: 0
  transforms: []
eval_dataset:
  source: builtin:digits
  split: test
  offset: 0
  transforms: []
explanations_group: digits_mlp
auto_build: true
