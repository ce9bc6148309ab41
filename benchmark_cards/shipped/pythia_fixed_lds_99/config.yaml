id: pythia_fixed_lds_99
description: The blocks of Pythia-14M (Biderman et al.) trained on 256 runs of 32
  tokens from WikiText-2's validation split (Merity et al.). The run is repeated 64
  times with three of the rows dropped.
license: cc-by-sa-3.0
task: linear_datamodeling
task_args:
  seeds: 1
  measurement: log_prob
  run: fixed
  subsets: 64
  alpha: 0.99
  correlation: spearman
  ensemble: 0
  keep_checkpoints: false
  sealed_subsets: 0
seed: 42
model:
  name: transformers
  args:
    pretrained: EleutherAI/pythia-14m
    revision: cf967c0a9a04383db6f7b1108d86b2962634b4ac
    head: causal_lm
    freeze:
    - gpt_neox.embed_in
    - lm_head
    frozen_once: true
    dropout: 0
training:
  optimizer: adamw
  lr: 1.2e-05
  scheduler: linear
  epochs: 1
  batch_size: 8
  num_checkpoints: 1
  optimizer_kwargs:
    eps_root: 1.0
  scheduler_kwargs:
    interval: step
train_dataset:
  source: Salesforce/wikitext
  split: validation
  config: wikitext-2-raw-v1
  blocks:
    size: 32
  offset: 0
  limit: 6400
  part:
    start: 0.0
    stop: 0.04
    seed: 0
  transforms: []
eval_dataset:
  source: Salesforce/wikitext
  split: test
  config: wikitext-2-raw-v1
  blocks:
    size: 32
  offset: 0
  limit: 6250
  part:
    start: 0.0
    stop: 0.02
    seed: 0
  transforms: []
explanations_group: pythia_wikitext
auto_build: true
