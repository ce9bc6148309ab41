id: sst2_multi_shortcut_detection
description: >-
  BERT-Tiny (Turc et al.) on 2,000 sentences of SST-2 (Socher et al.). Each of four words marks its
  own positive sentences, which are relabelled as negative. Twelve more are decoys, each on 15 % of
  all sentences. All its weights are trained.
task: shortcut_detection
task_args:
  label: 0
  fraction: 0.25
  triggers: [norway, tuesday, violin, glacier]
  decoys: [algebra, cathedral, kidney, otter, purple, senator, sergeant, sodium, tennis, tractor, walnut, yacht]
  decoy_fraction: 0.15
seed: 42
model:
  name: transformers
  args:
    pretrained: google/bert_uncased_L-2_H-128_A-2
    revision: 30b0a37ccaaa32f332884b96992754e246e48c5f
    head: classification
    max_length: 28
    dropout: 0
training: {optimizer: adamw, lr: 0.0007, scheduler: linear, scheduler_kwargs: {interval: step}, epochs: 3, batch_size: 32, num_checkpoints: 2}
train_dataset: {source: SetFit/sst2, split: train, input: text, label: label, limit: 2000}
eval_dataset: {source: SetFit/sst2, split: test, input: text, label: label, limit: 1000}
