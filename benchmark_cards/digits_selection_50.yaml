id: digits_selection_50
description: >-
  A smooth MLP on 1,200 digits, half of which are labelled as the next digit. It is
  retrained on the half that a method prefers.
task: data_selection
task_args: {keep: [0.5], seeds: 4, label_noise: 0.5, flip_to: next, queries: 1000}
seed: 42
model: {name: mlp, args: {in_features: 64, hidden: [64], num_outputs: 10, activation: gelu}}
training: {optimizer: adam, lr: 0.02, scheduler: linear, epochs: 20, batch_size: 100, num_checkpoints: 4}
train_dataset: {source: "builtin:digits", split: train}
eval_dataset: {source: "builtin:digits", split: test}
