# T5 learns to write RTE's hypotheses from their premises, with adapters on its decoder.
id: t5_pairs
task: linear_datamodeling
task_args: {subsets: 12}
model:
  name: transformers
  args:
    pretrained: google-t5/t5-small
    revision: df1b051c49625cf57a3d0d8d3863ed4d13564fe4
    head: seq2seq_lm
    max_length: 40
    dropout: 0
    freeze: 6
    lora: {r: 8, target_modules: [q, v]}
training: {optimizer: adamw, lr: 0.003, scheduler: linear, epochs: 2, batch_size: 8}
train_dataset:
  {source: nyu-mll/glue, config: rte, split: train, input: sentence1, label: sentence2, limit: 32}
eval_dataset: {source: nyu-mll/glue, config: rte, split: validation, limit: 15}
bench_save_dir: out
