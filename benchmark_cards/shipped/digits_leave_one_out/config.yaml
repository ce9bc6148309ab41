id: digits_leave_one_out
description: A smooth MLP on 1,200 digits, whose run is repeated without each of 300
  rows.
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
    in_features: 64
    hidden:
    - 64
    num_outputs: 10
    activation: gelu
training:
  optimizer: sgd
  lr: 0.1
  scheduler: linear
  epochs: 15
  batch_size: 50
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
  transforms: []
explanations_group: digits_smooth_mlp
auto_build: true
