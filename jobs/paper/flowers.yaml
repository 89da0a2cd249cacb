# Flowers-102 in three rounds: table 6 and appendix A.4 of the SST paper.
labeled: s3://YOUR-BUCKET/flowers/train
test: s3://YOUR-BUCKET/flowers/test
shots: 10
unlabeled:
  - s3://YOUR-BUCKET/imagenet-1k/train
  - s3://YOUR-BUCKET/imagenet-21k
out: s3://YOUR-BUCKET/runs/flowers

preset: paper
size: 224
baseline_model: resnet18
supervised: {epochs: 250, drop_every: 100}
rounds:
  - model: resnext50  # on the whole of the first source
    pretrain: {epochs: 30, drop_every: 25}
  - model: resnext50
    images: 3000000
    pretrain: {epochs: 20, drop_every: 15}
  - model: resnext101
    images: 7000000
    pretrain: {epochs: 15, drop_every: 10, batch: 128}
