id: bert_rte_lds
description: >-
  BERT (Devlin et al.) on GLUE's RTE (Wang et al.), scored on the 500 retrainings that kronfluence
  published. Only the main model is trained, which wants a GPU.
task: linear_datamodeling
task_args:
  measurement: margin
  truth:
    masks:
      url: https://raw.githubusercontent.com/pomonam/kronfluence/884255f359e9b7d3d127f94c076901a838d63b09/examples/glue/files/masks.pt
      sha256: 64ecf3094f1ec6a91d90823f06bb96c9aa41875b2c27117d3344192ca55a6498
    outcomes:
      url: https://raw.githubusercontent.com/pomonam/kronfluence/884255f359e9b7d3d127f94c076901a838d63b09/examples/glue/files/margins.pt
      sha256: a669844199337051d84078f556cd333f5ac4dc575d2b4f03c103920135efcc61
    credit: Bae et al., github.com/pomonam/kronfluence, examples/glue/files (Apache-2.0)
seed: 42
model:
  name: transformers
  args:
    pretrained: google-bert/bert-base-cased
    revision: cd5ef92a9fb2f889e972770a36d4ed042daf221e
    head: classification
    max_length: 128
training: {optimizer: adamw, lr: 2.0e-5, epochs: 3, batch_size: 32}
train_dataset: {source: nyu-mll/glue, config: rte, split: train, limit: 2432, input: [sentence1, sentence2], label: label}
eval_dataset: {source: nyu-mll/glue, config: rte, split: validation, input: [sentence1, sentence2], label: label}
auto_build: false
