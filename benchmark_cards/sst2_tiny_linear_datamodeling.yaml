id: sst2_tiny_linear_datamodeling
description: >-
  BERT-Tiny (Turc et al.) on 400 sentences of SST-2 (Socher et al.), retrained twice on each of 48
  halves. Only its pooler and head are trained.
task: linear_datamodeling
task_args: {subsets: 48, alpha: 0.5, seeds: 2}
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
training: {optimizer: adamw, lr: 0.002, optimizer_kwargs: {eps_root: 1.0e-8}, scheduler: linear, scheduler_kwargs: {interval: step}, epochs: 2, batch_size: 10, num_checkpoints: 2}
train_dataset: {source: SetFit/sst2, split: train, input: text, label: label, limit: 400}
eval_dataset: {source: SetFit/sst2, split: test, input: text, label: label, limit: 125}
explanations_group: sst2_tiny
