id: digits_removal_6
description: A smooth MLP on 1,200 digits, whose run is repeated without each query's
  top 6 rows.
task: counterfactual_removal
task_args:
  seeds: 1
  run: fixed
  k:
  - 6
seed: 42
model:
  name: mlp
  args:
    in_features: 64
    hidden:
    - 64
    num_outputs: 10
    activation: gelu
training:
  optimizer: sgd
  lr: 0.1
  scheduler: linear
  epochs: 10
  batch_size: 100
  num_checkpoints: 5
  optimizer_kwargs:
    momentum: 0.9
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
  limit: 120
  transforms: []
auto_build: true
