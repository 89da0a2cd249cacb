# The questions of capacity.yaml, for two cores. Name your own images with --set labeled=SRC and so on.
command: train
out: runs/capacity
stop_early: false # a growing schedule starts behind on purpose
settings:
  labeled: ../shared/data/eurosat/labeled-0
  val: ../shared/data/eurosat/labeled-1
  test: ../shared/data/eurosat/test
  unlabeled: ../shared/data/eurosat/unlabeled
  preset: paper # which delivers its last model, so that the schedules are what is compared
  init: pretrained
  pseudo_labels: soft
  supervised: &adamw
    optimizer: adamw
    epochs: 20
    batch: 32
    lr: 0.001
    weight_decay: 0.05
    warmup: 0.05
    drop_every: null
    augment: {least_area: 0.5, turn: true}
  pretrain: {<<: *adamw, epochs: 2, lr: 0.002}
space:
  schedule:
    cases:
      all at once:
        rounds:
          - {model: resnet34, images: 6000, finetune: &brief {epochs: 4, lr: 0.0002}}
      fixed:
        rounds:
          - {model: resnet18, images: 1000, finetune: *brief}
          - {model: resnet18, images: 2000, finetune: *brief}
          - {model: resnet18, images: 3000, finetune: *brief}
      growing, equal slices:
        rounds:
          - {model: resnet18, images: 2000, finetune: *brief}
          - {model: resnet18, images: 2000, finetune: *brief}
          - {model: resnet34, images: 2000, finetune: *brief}
      growing:
        rounds:
          - {model: resnet18, images: 1000, finetune: *brief}
          - {model: resnet18, images: 2000, finetune: *brief}
          - {model: resnet34, images: 3000, finetune: *brief}
