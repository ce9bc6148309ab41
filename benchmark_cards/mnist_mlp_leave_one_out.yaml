id: mnist_mlp_leave_one_out
description: >-
  A smooth MLP on 2,000 MNIST images at 14×14, whose run is repeated without each of 300 rows.
task: leave_one_out
task_args: {rows: 300}
seed: 42
model: {name: mlp, args: {in_features: 196, hidden: [32], num_outputs: 10, activation: gelu}}
training: {optimizer: sgd, lr: 0.1, optimizer_kwargs: {momentum: 0.9}, scheduler: linear, epochs: 8, batch_size: 100, num_checkpoints: 4}
train_dataset: {source: ylecun/mnist, split: train, limit: 2000, transforms: [{resize: 14}, {normalize: {mean: 0.13, std: 0.3}}]}
eval_dataset: {source: ylecun/mnist, split: test, limit: 500, transforms: [{resize: 14}, {normalize: {mean: 0.13, std: 0.3}}]}
