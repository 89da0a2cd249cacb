# Forgetting against intransigence for each regularizer and strength: figure 4 of the PFR paper.
command: continual
out: s3://YOUR-BUCKET/sweeps/strength
stop_early: false # the figure needs every trial's last task
settings:
  data: torchvision://CIFAR100?download=true
  split_classes: 4
  preset: paper
  intransigence: true
space:
  regularizer:
    cases:
      ft: {method: ft}
      pfr 0.3: {method: pfr, strength: 0.3}
      pfr 1: {method: pfr, strength: 1}
      pfr 3: {method: pfr, strength: 3}
      pfr 10: {method: pfr, strength: 10}
      pfr 25: {method: pfr, strength: 25}
      pfr 60: {method: pfr, strength: 60}
      fd 0.03: {method: fd, strength: 0.03}
      fd 0.3: {method: fd, strength: 0.3}
      fd 3: {method: fd, strength: 3}
      ewc 10: {method: ewc, strength: 10}
      ewc 100: {method: ewc, strength: 100}
      ewc 1000: {method: ewc, strength: 1000}
