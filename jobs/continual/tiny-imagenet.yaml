# Tiny ImageNet in four tasks, with transfer to Cars and Aircraft: tables 3 and 4 of the PFR paper.
data: s3://YOUR-BUCKET/tiny-imagenet-200?split=train
probe_test: s3://YOUR-BUCKET/tiny-imagenet-200?split=val
split_classes: 4
transfer:
  Cars: {train: s3://YOUR-BUCKET/cars/train, test: s3://YOUR-BUCKET/cars/test}
  Aircraft: {train: "torchvision://FGVCAircraft?split=trainval&download=true", test: "torchvision://FGVCAircraft?download=true"}
out: s3://YOUR-BUCKET/runs/tiny-imagenet

preset: paper
strength: {pfr: 3}  # the other methods keep their defaults
probe_lr: 0.05
