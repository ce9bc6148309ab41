id: mnist_counterfactual_removal
description: >-
  A smooth MLP on 2,000 MNIST images, whose run is repeated without each query's top 5, 10 and 20 rows.
task: counterfactual_removal
task_args: {k: [5, 10, 20], run: fixed}
seed: 42
model: {name: mlp, args: {in_features: 784, hidden: [32], num_outputs: 10, activation: gelu}}
training: {optimizer: sgd, lr: 0.05, optimizer_kwargs: {momentum: 0.9}, scheduler: linear, epochs: 8, batch_size: 100, num_checkpoints: 4}
train_dataset: {source: ylecun/mnist, split: train, limit: 2000, transforms: [{normalize: {mean: 0.1307, std: 0.3081}}]}
eval_dataset: {source: ylecun/mnist, split: test, limit: 500, transforms: [{normalize: {mean: 0.1307, std: 0.3081}}]}
