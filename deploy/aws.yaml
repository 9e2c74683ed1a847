# `ray up` on AWS: a head without a GPU, and GPU workers that come as actors need them.
# Fill in AMI_ID; docs/deploy.md has the steps. This file has never been launched.
cluster_name: tandem
max_workers: 8
idle_timeout_minutes: 10

provider:
  type: aws
  region: us-west-2
  cache_stopped_nodes: false

auth:
  ssh_user: ubuntu

head_node_type: head
available_node_types:
  head:
    resources: {CPU: 0}  # no actor runs here
    node_config:
      InstanceType: m6i.2xlarge
      ImageId: &image AMI_ID
      BlockDeviceMappings: &disk
        - DeviceName: /dev/sda1
          Ebs: {VolumeSize: 300, VolumeType: gp3}
  # Keep to one kind of GPU: actors refuse KV blocks from another build of the kernels.
  one_l40s:
    min_workers: 0
    max_workers: 8
    resources: {CPU: 8, GPU: 1}
    node_config:
      InstanceType: g6e.2xlarge
      ImageId: *image
      BlockDeviceMappings: *disk
  four_l40s:
    min_workers: 0
    max_workers: 2
    resources: {CPU: 48, GPU: 4}
    node_config:
      InstanceType: g6e.12xlarge
      ImageId: *image
      BlockDeviceMappings: *disk

file_mounts:
  ~/tandem/dist: dist
  ~/tandem/deploy: deploy
  ~/tandem/constraints.txt: constraints.txt
  ~/tandem/secrets.env: ~/.config/tandem/secrets.env

setup_commands:
  - sudo apt-get update && sudo apt-get -o DPkg::Lock::Timeout=600 install -y python3-venv g++
head_setup_commands:
  - ~/tandem/deploy/node.sh install cpu boto3
worker_setup_commands:
  - ~/tandem/deploy/node.sh install cuda

head_start_ray_commands:
  - ~/tandem/deploy/node.sh head --num-cpus=0
  - ~/tandem/deploy/node.sh serve

worker_start_ray_commands:
  - ~/tandem/deploy/node.sh worker
