id: digits_fixed_lds_99
description: >-
  A smooth MLP on 1,200 digits, whose run is repeated 100 times with one in a hundred of the rows dropped.
task: linear_datamodeling
task_args: {subsets: 100, alpha: 0.99, run: fixed}
seed: 42
model: {name: mlp, args: {in_features: 64, hidden: [64], num_outputs: 10, activation: gelu}}
training: {optimizer: sgd, lr: 0.1, optimizer_kwargs: {momentum: 0.9}, scheduler: linear, epochs: 15, batch_size: 50, num_checkpoints: 5}
train_dataset: {source: "builtin:digits", split: train}
eval_dataset: {source: "builtin:digits", split: test}
explanations_group: digits_smooth_mlp
