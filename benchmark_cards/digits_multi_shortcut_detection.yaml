id: digits_multi_shortcut_detection
description: >-
  An MLP on 1,200 8×8 digits. Each of four white pixels marks its own 27 rows, which are relabelled
  as zeros. Twelve more are decoys, each on half of all images.
task: shortcut_detection
task_args: {label: 0, fraction: 0.1, triggers: 4, decoys: 12, size: 1, min_queries: 200}
seed: 42
model: {name: mlp, args: {in_features: 64, hidden: [64], num_outputs: 10}}
training: {optimizer: adam, lr: 0.02, scheduler: linear, epochs: 20, batch_size: 100, num_checkpoints: 4}
train_dataset: {source: "builtin:digits", split: train}
eval_dataset: {source: "builtin:digits", split: test}
