# The image of rayjob.yaml. From the root of the checkout: docker build -f jobs/Dockerfile -t IMAGE .
# torch's wheels bring the CUDA libraries, so one image serves the head and both kinds of worker.
FROM rayproject/ray:2.61.0-py312
WORKDIR /home/ray
COPY --chown=ray pyproject.toml README.md LICENSE sst-ray/
COPY --chown=ray sst_ray sst-ray/sst_ray
RUN pip install --no-cache-dir ./sst-ray
COPY --chown=ray jobs jobs
