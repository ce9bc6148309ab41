id: wikitext_prompted_mrr
description: >-
  Pythia-14M (Biderman et al.) fine-tuned on 48 invented facts, as prompts and completions, among 20
  short sentences of WikiText-2 (Merity et al., from Wikipedia). Its blocks are trained, and its
  embeddings and head are not. Scored by the rank of the first evidence.
license: cc-by-sa-3.0
task: mrr
task_args: {subjects: 12, statements: 3, mentions: 3, sentences: 20, max_words: 10, prompted: true, min_queries: 20}
seed: 42
model:
  name: transformers
  args:
    pretrained: EleutherAI/pythia-14m
    revision: cf967c0a9a04383db6f7b1108d86b2962634b4ac
    head: causal_lm
    freeze: [gpt_neox.embed_in, lm_head]
    dropout: 0
training: {optimizer: adamw, lr: 0.001, scheduler: linear, scheduler_kwargs: {interval: step}, max_grad_norm: 1.0, epochs: 8, batch_size: 16}
train_dataset: {source: Salesforce/wikitext, config: wikitext-2-v1, split: validation, input: text, limit: 600}
