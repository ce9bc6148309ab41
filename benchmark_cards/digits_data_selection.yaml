id: digits_data_selection
description: >-
  A smooth MLP on 1,200 digits with 30 % wrong labels, retrained on the rows that a method prefers.
task: data_selection
task_args: {keep: [0.3, 0.5, 0.7], seeds: 5, label_noise: 0.3}
seed: 42
model: {name: mlp, args: {in_features: 64, hidden: [64], num_outputs: 10, activation: gelu}}
training: {optimizer: sgd, lr: 0.1, optimizer_kwargs: {momentum: 0.9}, scheduler: linear, epochs: 15, batch_size: 50, num_checkpoints: 5}
train_dataset: {source: "builtin:digits", split: train}
eval_dataset: {source: "builtin:digits", split: test}
