# CIFAR-100 in ten tasks: table 2 of the PFR paper. Choose the row with --objective, and --method ft or pfr.
data: torchvision://CIFAR100?download=true
split_classes: 10
out: s3://YOUR-BUCKET/runs/cifar100-10

preset: paper
