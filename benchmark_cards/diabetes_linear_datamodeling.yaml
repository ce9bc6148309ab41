id: diabetes_linear_datamodeling
description: Regression by an MLP on 342 diabetes patients, retrained twice on each of 60 halves.
task: linear_datamodeling
task_args: {subsets: 60, alpha: 0.5, seeds: 2}
seed: 42
objective: regression
model: {name: mlp, args: {in_features: 10, hidden: [32], num_outputs: 1}}
training: {optimizer: adam, lr: 0.01, scheduler: linear, epochs: 20, batch_size: 32, num_checkpoints: 4}
train_dataset: {source: "builtin:diabetes", split: train}
eval_dataset: {source: "builtin:diabetes", split: test}
