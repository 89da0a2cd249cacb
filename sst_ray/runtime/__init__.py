"""Where stages run: on Ray, or in this process."""

from sst_ray.runtime.secrets import shared_secret
from sst_ray.stores.addresses import ask_for_others

ask_for_others(shared_secret)  # here, since every worker imports this package to run its task
