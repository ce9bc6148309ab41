id: sst2_tiny_selection_50
description: >-
  BERT-Tiny (Turc et al.) on 400 sentences of SST-2 (Socher et al.) with 40 % wrong labels,
  retrained on the half that a method prefers. Only its pooler and head are trained.
task: data_selection
task_args: {keep: [0.5], seeds: 2, label_noise: 0.4}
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
eval_dataset: {source: SetFit/sst2, split: test, input: text, label: label, limit: 800}
