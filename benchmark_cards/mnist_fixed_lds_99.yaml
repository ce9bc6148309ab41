id: mnist_fixed_lds_99
description: >-
  A smooth LeNet on 2,000 MNIST images, whose run is repeated 64 times with one in a hundred of the rows dropped.
task: linear_datamodeling
task_args: {subsets: 64, alpha: 0.99, run: fixed}
seed: 42
model: {name: lenet, args: {num_outputs: 10, activation: gelu, pooling: average}}
training: {optimizer: adam, lr: 0.004, optimizer_kwargs: {eps_root: 1.0e-6}, scheduler: linear, epochs: 6, batch_size: 50, num_checkpoints: 3}
train_dataset: {source: ylecun/mnist, split: train, limit: 2000, transforms: [{normalize: {mean: 0.1307, std: 0.3081}}]}
eval_dataset: {source: ylecun/mnist, split: test, limit: 500, transforms: [{normalize: {mean: 0.1307, std: 0.3081}}]}
explanations_group: mnist_smooth_lenet
