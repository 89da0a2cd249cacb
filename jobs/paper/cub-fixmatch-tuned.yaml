# CUB-200, FixMatch with its own schedule: table 1 of the SST paper.
labeled: s3://YOUR-BUCKET/cub  # as distributed; its own list divides train from test
test: s3://YOUR-BUCKET/cub
shots: 30
unlabeled: s3://YOUR-BUCKET/imagenet-1k/train
out: s3://YOUR-BUCKET/runs/cub-fixmatch-tuned

preset: fixmatch
size: 224
baseline_model: resnet18
supervised: {steps: 80400, lr: 0.03, weight_decay: 0.0005, drop_every: null}  # a cosine
rounds:
  - model: resnet18
    pretrain: {steps: 80400, lr: 0.03, weight_decay: 0.0005}
