id: pythia_token_removal_80
description: >-
  The blocks of Pythia-14M (Biderman et al.) trained on 256 runs of 32 tokens from WikiText-2's
  validation split (Merity et al.). The run is repeated without each query's top 80 tokens.
license: cc-by-sa-3.0
task: counterfactual_removal
task_args: {k: [80], unit: token, run: fixed}
seed: 42
model:
  name: transformers
  args:
    pretrained: EleutherAI/pythia-14m
    revision: cf967c0a9a04383db6f7b1108d86b2962634b4ac
    head: causal_lm
    freeze: [gpt_neox.embed_in, lm_head]
    frozen_once: true
    dropout: 0
training: {optimizer: adamw, lr: 1.2e-5, optimizer_kwargs: {eps_root: 1.0}, scheduler: linear, scheduler_kwargs: {interval: step}, epochs: 1, batch_size: 8}
train_dataset: {source: Salesforce/wikitext, config: wikitext-2-raw-v1, split: validation, blocks: {size: 32}, limit: 6400, part: {stop: 0.04}}
eval_dataset: {source: Salesforce/wikitext, config: wikitext-2-raw-v1, split: test, blocks: {size: 32}, limit: 6250, part: {stop: 0.02}}
explanations_group: pythia_wikitext
