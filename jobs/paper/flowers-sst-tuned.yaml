# Flowers-102, SST with the schedules of section 4.1.1: table 1 of the SST paper.
labeled: s3://YOUR-BUCKET/flowers/train
test: s3://YOUR-BUCKET/flowers/test
shots: 10
unlabeled: s3://YOUR-BUCKET/imagenet-1k/train
out: s3://YOUR-BUCKET/runs/flowers-sst-tuned

preset: paper
size: 224
baseline_model: resnet18
supervised: {steps: 80400, lr: 0.03, weight_decay: 0.0005, drop_every: null}  # a cosine
rounds:
  - model: resnet18
    # With `steps`, the epochs only place the drop: 25/30 of the way is step 67,000.
    pretrain: &schedule {steps: 80400, lr: 0.1, weight_decay: 0.0001, epochs: 30, drop_every: 25}
    finetune: *schedule
