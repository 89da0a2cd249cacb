# TwentyI-1000 in one round on 11 million images: table 8 of the SST paper.
labeled: s3://YOUR-BUCKET/imagenet-1k/train
test: s3://YOUR-BUCKET/imagenet-1k/val
shots: 20
unlabeled: s3://YOUR-BUCKET/imagenet-21k
out: s3://YOUR-BUCKET/runs/no-streaming

preset: paper
size: 224
baseline_model: resnet18
supervised: {epochs: 150, drop_every: 60}
rounds:
  - model: resnext101
    images: 11000000
    # The paper's 486.96 hours are 30 epochs at this batch. It gives no drop, so this is its other 30-epoch schedule's.
    pretrain: {epochs: 30, drop_every: 25, batch: 128}
