id: mnist_selection_50
description: >-
  A smooth MLP on 2,000 MNIST images at 14×14, half of which are labelled as the next digit. It is
  retrained on the half that a method prefers.
task: data_selection
task_args: {keep: [0.5], seeds: 4, label_noise: 0.5, flip_to: next, queries: 1000}
seed: 42
model: {name: mlp, args: {in_features: 196, hidden: [32], num_outputs: 10, activation: gelu}}
training: {optimizer: adam, lr: 0.02, scheduler: linear, epochs: 15, batch_size: 100, num_checkpoints: 3}
train_dataset: {source: ylecun/mnist, split: train, limit: 2000, transforms: [{resize: 14}, {normalize: {mean: 0.13, std: 0.3}}]}
eval_dataset: {source: ylecun/mnist, split: test, limit: 2500, transforms: [{resize: 14}, {normalize: {mean: 0.13, std: 0.3}}]}
