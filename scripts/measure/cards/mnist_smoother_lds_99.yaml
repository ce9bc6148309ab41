id: mnist_smoother_lds_99
description: >-
  The LeNet of mnist_fixed_lds_99 at a quarter of the rate, repeated 32 times.
task: linear_datamodeling
task_args: {subsets: 32, alpha: 0.99, run: fixed}
seed: 42
model: {name: lenet, args: {num_outputs: 10, activation: gelu, pooling: average}}
training: {optimizer: adam, lr: 0.001, optimizer_kwargs: {eps_root: 1.0e-7}, scheduler: linear, epochs: 6, batch_size: 50, num_checkpoints: 3}
train_dataset: {source: ylecun/mnist, split: train, limit: 2000, transforms: [{normalize: {mean: 0.1307, std: 0.3081}}]}
eval_dataset: {source: ylecun/mnist, split: test, limit: 500, transforms: [{normalize: {mean: 0.1307, std: 0.3081}}]}
bench_save_dir: out
