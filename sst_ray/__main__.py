from sst_ray.cli import entry

entry()
