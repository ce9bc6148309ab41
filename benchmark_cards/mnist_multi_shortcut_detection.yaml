id: mnist_multi_shortcut_detection
description: >-
  An MLP on 5,000 MNIST images at 14×14. Each of four white 2×2 boxes marks its own 56 or 57 rows,
  which are relabelled as zeros. Twelve more are decoys, each on half of all images.
task: shortcut_detection
task_args: {label: 0, fraction: 0.05, triggers: 4, decoys: 12, size: 2, min_queries: 500}
seed: 42
model: {name: mlp, args: {in_features: 196, hidden: [128], num_outputs: 10}}
training: {optimizer: adam, lr: 0.02, scheduler: linear, epochs: 15, batch_size: 100, num_checkpoints: 3}
train_dataset: {source: ylecun/mnist, split: train, limit: 5000, transforms: [{resize: 14}, {normalize: {mean: 0.13, std: 1}}]}
eval_dataset: {source: ylecun/mnist, split: test, limit: 2000, transforms: [{resize: 14}, {normalize: {mean: 0.13, std: 1}}]}
