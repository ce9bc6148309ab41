id: sst2_tiny_linear_datamodeling
description: BERT-Tiny (Turc et al.) on 400 sentences of SST-2 (Socher et al.), retrained
  twice on each of 56 halves. Only its pooler and head are trained.
task: linear_datamodeling
task_args:
  seeds: 2
  measurement: margin
  subsets: 56
  alpha: 0.5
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
  lr: 0.004
  scheduler: linear
  epochs: 5
  batch_size: 20
  num_checkpoints: 2
  optimizer_kwargs: {}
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
auto_build: true
