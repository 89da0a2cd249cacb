# Fixed against growing capacity, slice sizes, and streaming against all at once, at the SST paper's scale.
command: train
out: s3://YOUR-BUCKET/sweeps/capacity
workers: 4
stop_early: false # a growing schedule starts behind on purpose
settings:
  labeled: s3://YOUR-BUCKET/twentyi-1000/train
  val: s3://YOUR-BUCKET/twentyi-1000/val
  test: s3://YOUR-BUCKET/twentyi-1000/test
  unlabeled: s3://YOUR-BUCKET/imagenet-21k
  preset: paper
  size: 224
  baseline_model: resnet18
space:
  schedule:
    cases:
      fixed:
        rounds:
          - {model: resnet18, images: 1000000}
          - {model: resnet18, images: 3000000, pretrain: &second {epochs: 20, drop_every: 15}}
          - {model: resnet18, images: 7000000, pretrain: &third {epochs: 15, drop_every: 10, batch: 128}}
      growing:
        rounds:
          - {model: resnext50, images: 1000000}
          - {model: resnext50, images: 3000000, pretrain: *second}
          - {model: resnext101, images: 7000000, pretrain: *third}
      growing, equal slices:
        rounds:
          - {model: resnext50, images: 3666666}
          - {model: resnext50, images: 3666666, pretrain: *second}
          - {model: resnext101, images: 3666666, pretrain: *third}
      all at once:
        rounds:
          - {model: resnext101, images: 11000000, pretrain: {batch: 128}}
