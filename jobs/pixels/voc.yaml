# Segmentation on PASCAL VOC 2012, starting from the normals of nyu.yaml: table 5 and appendix A.3 of the SST paper.
# The baseline is the table's third row, and the final model its fourth. --init scratch gives the first.
task: segment
labeled: s3://YOUR-BUCKET/VOC2012?split=train
test: s3://YOUR-BUCKET/VOC2012?split=val
unlabeled: s3://YOUR-BUCKET/imagenet-1k/train
out: s3://YOUR-BUCKET/runs/voc

preset: paper
init: s3://YOUR-BUCKET/runs/nyu
size: 224
workers: 1
