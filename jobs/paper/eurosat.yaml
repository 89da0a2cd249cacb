# EuroSAT in one round: table 3 and appendix A.1 of the SST paper.
labeled: s3://YOUR-BUCKET/eurosat/train
test: s3://YOUR-BUCKET/eurosat/test
shots: 20
unlabeled: s3://YOUR-BUCKET/imagenet-1k/train
out: s3://YOUR-BUCKET/runs/eurosat

preset: paper
size: 224
baseline_model: resnet18
supervised: {epochs: 4000, drop_every: 1500}
rounds:
  - model: resnet18
    pretrain: {epochs: 30, drop_every: 25}
