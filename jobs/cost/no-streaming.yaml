# The paper's cost comparison, from its own step times on four RTX 2080s. It needs no data:
#   sst-ray train --config jobs/cost/no-streaming.yaml --dry-run
preset: paper
baseline_model: resnet18
labeled: s3://YOUR-BUCKET/twentyi-1000
unlabeled: s3://YOUR-BUCKET/imagenet-21k
out: s3://YOUR-BUCKET/runs/no-streaming
workers: 4
price: 5
estimate:
  step_seconds: {resnext50: 0.39, resnext101: 0.68}
  stream: [11000000]
  labeled: 20000
  classes: 1000
rounds:
  - {model: resnext101, pretrain: {batch: 128}, finetune: {}}
