id: digits_data_selection
description: >-
  A smooth MLP on 1,200 digits with 40 % wrong labels, retrained on the rows that a method prefers.
task: data_selection
task_args: {keep: [0.6, 0.7, 0.8], seeds: 5, label_noise: 0.4, queries: 1000}
seed: 42
model: {name: mlp, args: {in_features: 64, hidden: [64], num_outputs: 10, activation: gelu}}
training: {optimizer: adam, lr: 0.02, scheduler: linear, epochs: 40, batch_size: 100, num_checkpoints: 4}
train_dataset: {source: "builtin:digits", split: train}
eval_dataset: {source: "builtin:digits", split: test}
