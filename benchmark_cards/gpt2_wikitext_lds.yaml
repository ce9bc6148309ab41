id: gpt2_wikitext_lds
description: >-
  GPT-2 (Radford et al.) on WikiText-2 (Merity et al.), scored on the 500 retrainings that
  kronfluence published. Only the main model is trained, which needs a GPU.
license: cc-by-sa-3.0
task: linear_datamodeling
task_args:
  truth:
    masks:
      url: https://raw.githubusercontent.com/pomonam/kronfluence/884255f359e9b7d3d127f94c076901a838d63b09/examples/wikitext/files/masks.pt
      sha256: b1bbe7ac2ba857cba19fd161747c34ce6b6b21f04ef361d76584b9d8f46d8282
    outcomes:
      url: https://raw.githubusercontent.com/pomonam/kronfluence/884255f359e9b7d3d127f94c076901a838d63b09/examples/wikitext/files/losses.pt
      sha256: 288c6ac9d8bf2a370b6ea735867668f22ec25a2732ea18a092d21fadaef4f2f6
    negate: true
    credit: Bae et al., github.com/pomonam/kronfluence, examples/wikitext/files (Apache-2.0)
seed: 42
model:
  name: transformers
  args:
    pretrained: openai-community/gpt2
    revision: 607a30d783dfa663caf39e06633721c8d4cfcd7e
    head: causal_lm
    max_length: 512
# kronfluence takes the mean over a row's 511 terms, and tdahub their sum. So eps is 511 times 1e-8.
training: {optimizer: adamw, lr: 3.0e-5, optimizer_kwargs: {eps: 5.11e-6}, epochs: 3, batch_size: 8}
train_dataset: {source: Salesforce/wikitext, config: wikitext-2-raw-v1, split: train, blocks: {size: 512, lines: 1000}}
eval_dataset: {source: Salesforce/wikitext, config: wikitext-2-raw-v1, split: validation, blocks: {size: 512, lines: 1000}}
auto_build: false
