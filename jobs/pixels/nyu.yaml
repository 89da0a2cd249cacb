# Surface normals on NYU Depth v2 with a million ImageNet images: table 4 and appendix A.2 of the SST paper.
task: normals
labeled: s3://YOUR-BUCKET/nyu/train
test: s3://YOUR-BUCKET/nyu/test
unlabeled: s3://YOUR-BUCKET/imagenet-1k/train
out: s3://YOUR-BUCKET/runs/nyu

preset: paper
size: 224
workers: 1
