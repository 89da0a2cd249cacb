# For `ray job submit --runtime-env jobs/runtime-env.yaml -- python -m sst_ray ...`, from the root of the checkout.
# The job runs this checkout's code, with the dependencies that are already installed on the nodes.
working_dir: .
excludes: [/.git, /.venv, /runs, /tests, /docs, /benchmarks]
env_vars:
  PYTHONUNBUFFERED: "1"
  # For a store other than Amazon's; see docs/cluster.md.
  # AWS_ENDPOINT_URL: https://s3.example.com
