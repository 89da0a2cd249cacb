# CIFAR-100 in four tasks, with transfer to SVHN: table 1 and figure 2 of the PFR paper. Choose the row with --method.
data: torchvision://CIFAR100?download=true
split_classes: 4
transfer:
  SVHN: {train: "torchvision://SVHN?download=true", test: "torchvision://SVHN?download=true"}
out: s3://YOUR-BUCKET/runs/cifar100-4

preset: paper
strength: {pfr: 3}  # the other methods keep their defaults
