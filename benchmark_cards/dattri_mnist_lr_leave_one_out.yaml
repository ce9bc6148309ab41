id: dattri_mnist_lr_leave_one_out
description: >-
  The setting of dattri's benchmark (Deng et al., 2024), logistic regression on 5,000 MNIST images,
  whose run is repeated without each of 1,000 rows.
task: leave_one_out
task_args: {rows: 1000, measurement: log_prob}
seed: 42
model: {name: linear, args: {in_features: 784, num_outputs: 10}}
training: {optimizer: sgd, lr: 0.01, scheduler: constant, epochs: 20, batch_size: 32, num_checkpoints: 10}
train_dataset: {source: ylecun/mnist, split: train, limit: 5000, transforms: [{normalize: {mean: 0.1307, std: 0.3081}}]}
eval_dataset: {source: ylecun/mnist, split: test, limit: 500, transforms: [{normalize: {mean: 0.1307, std: 0.3081}}]}
tune_dataset: {source: ylecun/mnist, split: test, offset: 500, limit: 500, transforms: [{normalize: {mean: 0.1307, std: 0.3081}}]}
