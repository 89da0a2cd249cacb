# One run on Kubernetes, in a Ray cluster that ends with it. Replace YOUR-REGISTRY and YOUR-BUCKET; see docs/cluster.md.
apiVersion: ray.io/v1
kind: RayJob
metadata:
  name: sst-ray
spec:
  entrypoint: >-
    sst-ray train --config /home/ray/jobs/paper/flowers.yaml
    --labeled s3://YOUR-BUCKET/flowers/train --test s3://YOUR-BUCKET/flowers/test
    --unlabeled s3://YOUR-BUCKET/imagenet-1k/train --unlabeled s3://YOUR-BUCKET/imagenet-21k
    --out s3://YOUR-BUCKET/runs/flowers --set index=s3://YOUR-BUCKET/index --workers 4
  backoffLimit: 3  # each retry gets a new cluster, and resumes from the run folder
  shutdownAfterJobFinishes: true
  ttlSecondsAfterFinished: 300
  rayClusterSpec:
    rayVersion: "2.61.0"
    enableInTreeAutoscaling: true
    autoscalerOptions: {version: v2, idleTimeoutSeconds: 600}  # long enough to outlast the pause between two stages
    authOptions: {mode: token}
    headGroupSpec:
      rayStartParams: {num-cpus: "0"}  # it runs only the driver
      template:
        spec:
          containers:
            - name: head
              image: &image YOUR-REGISTRY/sst-ray:latest
              envFrom: &storage
                - secretRef: {name: sst-ray-s3}
              resources:
                limits: {cpu: "4", memory: 28Gi}
    workerGroupSpecs:
      - groupName: gpu
        replicas: 0
        minReplicas: 0
        maxReplicas: 1
        rayStartParams: {}
        template:
          spec:
            tolerations:
              - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
            containers:
              - name: gpu
                image: *image
                envFrom: *storage
                resources:
                  limits: {cpu: "40", memory: 160Gi, nvidia.com/gpu: "4"}
      - groupName: decode
        replicas: 0
        minReplicas: 0
        maxReplicas: 8
        rayStartParams: {}
        template:
          spec:
            containers:
              - name: decode
                image: *image
                envFrom: *storage
                resources:
                  limits: {cpu: "14", memory: 48Gi}
