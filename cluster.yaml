# A Ray cluster on AWS, for `ray up cluster.yaml` from the root of the checkout.
# docs/cluster.md makes the two instance profiles and the image id that it needs.
cluster_name: sst-ray
auth_mode: token
max_workers: 12
idle_timeout_minutes: 10  # long enough to outlast the pause between two stages

provider:
  type: aws
  region: us-west-2
  availability_zone: us-west-2a  # gradients that cross zones are slower, and billed
  cache_stopped_nodes: false  # a stopped node's disk is still billed

auth:
  ssh_user: ubuntu

head_node_type: head
available_node_types:
  head:
    resources: {CPU: 0}  # it runs only the driver, which holds the list of all images
    node_config:
      InstanceType: r6i.xlarge
      ImageId: &image ami-YOUR-IMAGE
      IamInstanceProfile: {Name: sst-ray-head}
      BlockDeviceMappings: &disk
        - DeviceName: /dev/sda1
          Ebs: {VolumeSize: 200, VolumeType: gp3}
  gpu:
    min_workers: 0
    max_workers: 4  # a job without --workers asks for all of them
    resources: {CPU: 48, GPU: 4}
    node_config:
      InstanceType: g5.12xlarge
      ImageId: *image
      IamInstanceProfile: {Name: sst-ray-worker}
      InstanceMarketOptions: {MarketType: spot}
      BlockDeviceMappings: *disk
  decode:
    min_workers: 0
    max_workers: 8
    resources: {CPU: 16}
    node_config:
      InstanceType: m6a.4xlarge
      ImageId: *image
      IamInstanceProfile: {Name: sst-ray-worker}
      InstanceMarketOptions: {MarketType: spot}
      BlockDeviceMappings: *disk

# Not the whole checkout: Ray reads every file under a mount, even those that it does not copy.
file_mounts:
  ~/sst-ray/sst_ray: ./sst_ray
  ~/sst-ray/pyproject.toml: ./pyproject.toml
  ~/sst-ray/README.md: ./README.md
  ~/sst-ray/LICENSE: ./LICENSE
rsync_exclude: [__pycache__]
# A worker that joins days later must get the head's versions, not the newest.
cluster_synced_files: [~/versions.txt]

setup_commands:
  - sudo apt-get update && sudo apt-get -o DPkg::Lock::Timeout=600 install -y python3-venv
  - python3 -m venv ~/venv
  - grep -qF '$HOME/venv/bin' ~/.bashrc || echo 'export PATH=$HOME/venv/bin:$PATH' >> ~/.bashrc
head_setup_commands:
  - pip install ~/sst-ray boto3 && pip freeze --exclude sst-ray > ~/versions.txt
worker_setup_commands:
  - pip install --constraint ~/versions.txt ~/sst-ray

head_start_ray_commands:
  - ray stop
  - ulimit -n 65536; ray start --head --port=6379 --autoscaling-config=~/ray_bootstrap_config.yaml --disable-usage-stats
worker_start_ray_commands:
  - ray stop
  # The image mounts an instance's NVMe drives here. The decode nodes have none.
  - >-
    if mountpoint -q /opt/dlami/nvme; then export SST_RAY_CACHE=/opt/dlami/nvme/sst-ray;
    sudo install -d -o ubuntu $SST_RAY_CACHE; fi;
    ulimit -n 65536; ray start --address=$RAY_HEAD_IP:6379 --disable-usage-stats
