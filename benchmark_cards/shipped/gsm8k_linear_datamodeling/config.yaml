id: gsm8k_linear_datamodeling
description: SmolLM2-135M-Instruct (Allal et al.) tuned with LoRA on 256 short problems
  of GSM8K (Cobbe et al.), and again twice on each of 64 halves. Its top four blocks
  have adapters.
task: linear_datamodeling
task_args:
  seeds: 2
  measurement: log_prob
  subsets: 64
  alpha: 0.5
  correlation: spearman
  ensemble: 0
  keep_checkpoints: false
  sealed_subsets: 0
seed: 42
model:
  name: transformers
  args:
    pretrained: HuggingFaceTB/SmolLM2-135M-Instruct
    revision: 12fd25f77366fa6b3b4b768ec3050bf629380bac
    head: causal_lm
    freeze: 26
    lora:
      r: 16
training:
  optimizer: adamw
  lr: 0.001
  scheduler: linear
  epochs: 1
  batch_size: 4
  num_checkpoints: 1
  optimizer_kwargs: {}
  scheduler_kwargs:
    interval: step
train_dataset:
  source: openai/gsm8k
  split: train
  config: main
  max_tokens: 96
  offset: 0
  limit: 256
  transforms: []
eval_dataset:
  source: openai/gsm8k
  split: test
  config: main
  max_tokens: 112
  offset: 0
  limit: 125
  transforms: []
auto_build: true
