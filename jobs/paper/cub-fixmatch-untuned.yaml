# CUB-200, FixMatch with the schedules of appendix A.4: table 2 of the SST paper.
labeled: s3://YOUR-BUCKET/cub  # as distributed; its own list divides train from test
test: s3://YOUR-BUCKET/cub
shots: 30
unlabeled: s3://YOUR-BUCKET/imagenet-1k/train
out: s3://YOUR-BUCKET/runs/cub-fixmatch-untuned

preset: fixmatch
size: 224
baseline_model: resnet18
supervised: {steps: null, epochs: 90, drop_every: 30, lr: 0.1, weight_decay: 0.0001}
rounds:
  - model: resnet18
    # The appendix has no schedule for FixMatch, so this is the one for the same unlabelled images.
    pretrain: {steps: null, epochs: 30, drop_every: 25, lr: 0.1, weight_decay: 0.0001}
