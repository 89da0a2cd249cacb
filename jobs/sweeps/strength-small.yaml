# The question of strength.yaml, for two cores. Name your own images with --set data=SRC --set probe_test=SRC.
command: continual
out: runs/strength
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
  regularizer:
    cases:
      ft: {method: ft}
      pfr 0.3: {method: pfr, strength: 0.3}
      pfr 3: {method: pfr, strength: 3}
      pfr 25: {method: pfr, strength: 25}
      fd: {method: fd}
      ewc: {method: ewc}
