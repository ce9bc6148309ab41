id: sst2_tiny_fixed_lds_99
description: BERT-Tiny (Turc et al.) on 400 sentences of SST-2 (Socher et al.), whose
  run is repeated 48 times with one in a hundred of the rows dropped. Only its pooler
  and head are trained.
task: linear_datamodeling
task_args:
  seeds: 1
  measurement: margin
  run: fixed
  subsets: 48
  alpha: 0.99
  correlation: spearman
  ensemble: 0
  keep_checkpoints: false
  sealed_subsets: 0
seed: 42
model:
  name: transformers
  args:
    pretrained: google/bert_uncased_L-2_H-128_A-2
    revision: 30b0a37ccaaa32f332884b96992754e246e48c5f
    head: classification
    freeze: 2
    max_length: 32
    dropout: 0
training:
  optimizer: adamw
  lr: 0.002
  scheduler: linear
  epochs: 2
  batch_size: 10
  num_checkpoints: 2
  optimizer_kwargs:
    eps_root: 1.0e-08
  scheduler_kwargs:
    interval: step
train_dataset:
  source: SetFit/sst2
  split: train
  input: text
  label: label
  offset: 0
  limit: 400
  transforms: []
eval_dataset:
  source: SetFit/sst2
  split: test
  input: text
  label: label
  offset: 0
  limit: 125
  transforms: []
explanations_group: sst2_tiny
auto_build: true
