# CUB-200, SST with the schedules of appendix A.4: table 2 of the SST paper.
labeled: s3://YOUR-BUCKET/cub  # as distributed; its own list divides train from test
test: s3://YOUR-BUCKET/cub
shots: 30
unlabeled: s3://YOUR-BUCKET/imagenet-1k/train
out: s3://YOUR-BUCKET/runs/cub-sst-untuned

preset: paper
size: 224
baseline_model: resnet18
supervised: {epochs: 90, drop_every: 30}
rounds:
  - model: resnet18
    pretrain: {epochs: 30, drop_every: 25}
