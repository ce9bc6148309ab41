id: sst2_fixed_lds_99
description: >-
  MiniLM fine-tuned on SST-2 (Socher et al.), whose run is repeated 40 times with one in a hundred of
  the rows dropped. To fit a laptop it takes 600 of the 6,920 sentences, and only its top block and
  its head are trained.
task: linear_datamodeling
task_args: {subsets: 40, alpha: 0.99, run: fixed}
seed: 42
model:
  name: transformers
  args:
    pretrained: sentence-transformers/all-MiniLM-L6-v2
    revision: 1110a243fdf4706b3f48f1d95db1a4f5529b4d41
    head: classification
    freeze: 5
    dropout: 0
training: {optimizer: adamw, lr: 0.0005, optimizer_kwargs: {eps_root: 1.0e-8}, scheduler: linear, scheduler_kwargs: {interval: step}, epochs: 2, batch_size: 32, num_checkpoints: 2}
train_dataset: {source: SetFit/sst2, split: train, input: text, label: label, limit: 600}
eval_dataset: {source: SetFit/sst2, split: test, input: text, label: label, limit: 250}
