# The top two blocks of DINOv2 on a sample of CIFAR-10, at a size that suits one CPU core.
id: dinov2_cifar
task: class_detection
model:
  name: transformers
  args:
    pretrained: facebook/dinov2-small
    revision: ed25f3a31f01632728cabb09d1542f84ab7b0056
    head: image_classification
    image_size: 70
    freeze: 10
training: {optimizer: adamw, lr: 0.0003, scheduler: linear, epochs: 3, batch_size: 20}
train_dataset: {source: samples/cifar10_jpeg, split: train, part: {stop: 0.08}}
eval_dataset: {source: samples/cifar10_jpeg, split: test, part: {stop: 0.1}}
bench_save_dir: out
