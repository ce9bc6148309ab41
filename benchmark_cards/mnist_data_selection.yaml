id: mnist_data_selection
description: >-
  A smooth MLP on 2,000 MNIST images with 30 % wrong labels, retrained on the rows that a method prefers.
task: data_selection
task_args: {keep: [0.6, 0.7, 0.8], seeds: 5, label_noise: 0.3, queries: 1000}
seed: 42
model: {name: mlp, args: {in_features: 784, hidden: [32], num_outputs: 10, activation: gelu}}
training: {optimizer: sgd, lr: 0.05, optimizer_kwargs: {momentum: 0.9}, scheduler: linear, epochs: 8, batch_size: 100, num_checkpoints: 4}
train_dataset: {source: ylecun/mnist, split: train, limit: 2000, transforms: [{normalize: {mean: 0.1307, std: 0.3081}}]}
eval_dataset: {source: ylecun/mnist, split: test, limit: 2500, transforms: [{normalize: {mean: 0.1307, std: 0.3081}}]}
