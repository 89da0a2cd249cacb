# TwentyI-1000 with ResNet-18 in every round: table 7 of the SST paper.
labeled: s3://YOUR-BUCKET/imagenet-1k/train
test: s3://YOUR-BUCKET/imagenet-1k/val
shots: 20
unlabeled:
  - s3://YOUR-BUCKET/imagenet-1k/train
  - s3://YOUR-BUCKET/imagenet-21k
out: s3://YOUR-BUCKET/runs/fixed-capacity

preset: paper
size: 224
baseline_model: resnet18
supervised: {epochs: 150, drop_every: 60}
rounds:
  - model: resnet18  # on the whole of the first source
    pretrain: {epochs: 30, drop_every: 25}
  - model: resnet18
    images: 3000000
    pretrain: {epochs: 20, drop_every: 15}
  - model: resnet18
    images: 7000000
    pretrain: {epochs: 15, drop_every: 10}
