# All seven methods, for two cores. With the --out of strength-small.yaml, it reuses that sweep's stages.
command: continual
out: runs/methods
stop_early: false
settings:
  data: ../shared/data/cifar100/train.parquet
  probe_test: ../shared/data/cifar100/test.parquet
  split_classes: 4
  probe_shots: 50
  intransigence: true
  init: scratch
  model: resnet10t
  size: 16
  projector_width: 512
  schedule: {steps: 80, batch: 64, lr: 0.002}
space:
  method: [cassle, cj, joint, ft, ewc, fd, pfr]
