# Flowers-102, SST with the schedules of appendix A.4: table 2 of the SST paper.
labeled: s3://YOUR-BUCKET/flowers/train
test: s3://YOUR-BUCKET/flowers/test
shots: 10
unlabeled: s3://YOUR-BUCKET/imagenet-1k/train
out: s3://YOUR-BUCKET/runs/flowers-sst-untuned

preset: paper
size: 224
baseline_model: resnet18
supervised: {epochs: 250, drop_every: 100}
rounds:
  - model: resnet18
    pretrain: {epochs: 30, drop_every: 25}
