# Flowers-102, FixMatch with the schedules of appendix A.4: table 2 of the SST paper.
labeled: s3://YOUR-BUCKET/flowers/train
test: s3://YOUR-BUCKET/flowers/test
shots: 10
unlabeled: s3://YOUR-BUCKET/imagenet-1k/train
out: s3://YOUR-BUCKET/runs/flowers-fixmatch-untuned

preset: fixmatch
size: 224
baseline_model: resnet18
supervised: {steps: null, epochs: 250, drop_every: 100, lr: 0.1, weight_decay: 0.0001}
rounds:
  - model: resnet18
    # The appendix has no schedule for FixMatch, so this is the one for the same unlabelled images.
    pretrain: {steps: null, epochs: 30, drop_every: 25, lr: 0.1, weight_decay: 0.0001}
