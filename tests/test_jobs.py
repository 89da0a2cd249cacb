"""The job files say what the paper says, and the cluster files are ones that Ray accepts."""

import math
import os
import shlex
import subprocess
from pathlib import Path

import jsonschema
import kubernetes_validate
import pytest
import yaml

from sst_ray.cli import _parser
from sst_ray.config.resolve import continual_settings, gather, train_settings
from sst_ray.config.sweep import sweep_settings
from sst_ray.planning.continual import objective_options

ROOT = Path(__file__).parents[1]
PAPER = ROOT / "jobs/paper"

# From the paper. A schedule is its length, and the learning rate from each epoch or step on.
FLOWERS = 250, {0: 0.1, 100: 0.01, 200: 0.001}
CUB = 90, {0: 0.1, 30: 0.01, 60: 0.001}
TWENTY = 150, {0: 0.1, 60: 0.01, 120: 0.001}
CROSS_DOMAIN = 4000, {0: 0.1, 1500: 0.01, 3000: 0.001}
U1, U2, U3 = (30, {0: 0.1, 25: 0.01}), (20, {0: 0.1, 15: 0.01}), (15, {0: 0.1, 10: 0.01})
TUNED = 80_400, {0: 0.1, 67_000: 0.01}

# A round is its model, images, batch and schedule.
GROWING = [("resnext50", None, 256, U1), ("resnext50", 3_000_000, 256, U2), ("resnext101", 7_000_000, 128, U3)]
FIXED = [("resnet18", images, 256, schedule) for _, images, _, schedule in GROWING]
STEPPED = {
    "flowers": (10, FLOWERS, GROWING),
    "cub": (30, CUB, GROWING),
    "twentyi-1000": (20, TWENTY, GROWING),
    "fixed-capacity": (20, TWENTY, FIXED),
    "no-streaming": (20, TWENTY, [("resnext101", 11_000_000, 128, U1)]),
    **dict.fromkeys(["eurosat", "isic", "crop-diseases"], (20, CROSS_DOMAIN, FIXED[:1])),
    **dict.fromkeys(["flowers-sst-untuned", "flowers-fixmatch-untuned"], (10, FLOWERS, FIXED[:1])),
    **dict.fromkeys(["cub-sst-untuned", "cub-fixmatch-untuned"], (30, CUB, FIXED[:1])),
}
WITH_COSINE = {"flowers-sst-tuned": 10, "flowers-fixmatch-tuned": 10, "cub-sst-tuned": 30, "cub-fixmatch-tuned": 30}


def settings_of(name, **flags):
    return train_settings(gather(flags, str(PAPER / f"{name}.yaml"), []))


def read_yaml(path):
    return yaml.safe_load((ROOT / path).read_text())


def assert_sgd(schedule, length, batch, weight_decay):
    assert (schedule.optimizer, schedule.momentum, schedule.smoothing) == ("sgd", 0.9, 0)
    assert (schedule.steps or schedule.epochs, schedule.batch, schedule.weight_decay) == (length, batch, weight_decay)


def assert_stepped(schedule, expected, batch=256):
    length, rates = expected
    assert_sgd(schedule, length, batch, 1e-4)
    for (first, rate), end in zip(rates.items(), [*list(rates)[1:], length], strict=True):
        for at in (first, end - 1):
            assert schedule.rate(at / length, (at + 1) / length) == pytest.approx(rate)


def assert_fixmatch_cosine(schedule):
    assert_sgd(schedule, 80_400, 256, 5e-4)
    for done in (0, 0.25, 0.5, 1):
        assert schedule.rate(done, done) == pytest.approx(0.03 * math.cos(math.pi * done / 2) ** 2)


def test_every_job_file_is_checked_here():
    assert {path.stem for path in PAPER.iterdir()} == {*STEPPED, *WITH_COSINE}


@pytest.mark.parametrize("name", [*STEPPED, *WITH_COSINE])
def test_a_job_starts_a_resnet18_from_scratch_and_has_its_own_run_folder(name):
    settings = settings_of(name)
    assert (settings.init, settings.baseline_model) == ("scratch", "resnet18")
    assert settings.out == f"s3://YOUR-BUCKET/runs/{name}"
    if "fixmatch" in name:
        assert settings.preset == "fixmatch"
    else:
        assert (settings.preset, settings.pseudo_labels) == ("paper", "hard")


@pytest.mark.parametrize("name", STEPPED)
def test_rates_drop_at_the_papers_epochs(name):
    settings, (shots, on_labels, rounds) = settings_of(name), STEPPED[name]
    assert settings.shots == shots
    assert_stepped(settings.supervised, on_labels)
    for entry, (model, images, batch, schedule) in zip(settings.rounds, rounds, strict=True):
        assert (entry.model, entry.images) == (model, images)
        assert_stepped(entry.pretrain, schedule, batch)
        assert_stepped(entry.finetune, on_labels)


@pytest.mark.parametrize("name", WITH_COSINE)
def test_the_tuned_comparison_follows_the_papers_steps(name):
    settings = settings_of(name)
    (only,) = settings.rounds
    assert (settings.shots, only.model) == (WITH_COSINE[name], "resnet18")
    assert_fixmatch_cosine(settings.supervised)
    if "fixmatch" in name:
        assert_fixmatch_cosine(only.pretrain)
    else:
        assert_stepped(only.pretrain, TUNED)
        assert_stepped(only.finetune, TUNED)


def test_flags_replace_every_placeholder():
    flags = {"labeled": "s3://b/l", "test": "s3://b/t", "unlabeled": ["s3://b/u", "s3://b/v"], "out": "s3://b/run"}
    assert "YOUR-BUCKET" not in settings_of("flowers", **flags).model_dump_json()


def test_ray_accepts_the_cluster_file():
    from ray.autoscaler._private.util import validate_config

    cluster = read_yaml("cluster.yaml")
    validate_config(cluster)
    assert all((ROOT / path).exists() for path in cluster["file_mounts"].values() if not path.startswith("~"))


def test_the_cluster_rents_no_gpu_without_a_job_and_stays_in_one_zone():
    cluster = read_yaml("cluster.yaml")
    assert not any(kind.get("min_workers") for kind in cluster["available_node_types"].values())
    assert "," not in cluster["provider"]["availability_zone"]


@pytest.mark.parametrize("has_nvme", [True, False])
def test_a_worker_keeps_its_copies_on_nvme_where_it_has_some(has_nvme):
    stand_ins = f"mountpoint() {{ {str(has_nvme).lower()}; }}; sudo() {{ :; }}; ray() {{ printenv SST_RAY_CACHE; }}; "
    command = stand_ins + read_yaml("cluster.yaml")["worker_start_ray_commands"][-1]
    printed = subprocess.run(["bash", "-c", command], env={"PATH": os.defpath}, capture_output=True, text=True).stdout
    assert printed == "/opt/dlami/nvme/sst-ray\n" * has_nvme


def test_ray_accepts_the_runtime_environment():
    from ray.runtime_env import RuntimeEnv

    given = read_yaml("jobs/runtime-env.yaml")
    assert given.keys() <= RuntimeEnv.known_fields
    assert RuntimeEnv(**given).working_dir() == "."


@pytest.mark.skipif("KUBERAY_CRD" not in os.environ, reason="needs KubeRay's ray.io_rayjobs.yaml, named by KUBERAY_CRD")
def test_kuberay_accepts_the_rayjob():
    def closed(schema):
        """Kubernetes drops a field that it does not know, so a misspelt one must fail here."""
        if not isinstance(schema, dict):
            return schema
        inner = {key: closed(value) for key, value in schema.items()}
        return {"additionalProperties": False, **inner} if "properties" in schema else inner

    versions = yaml.load(Path(os.environ["KUBERAY_CRD"]).read_text(), yaml.CSafeLoader)["spec"]["versions"]
    schema = closed(next(version for version in versions if version["name"] == "v1")["schema"]["openAPIV3Schema"])
    job = read_yaml("jobs/rayjob.yaml")
    jsonschema.validate(job, schema, jsonschema.Draft4Validator)
    job["spec"]["rayClusterSpec"]["workerGroupSpecs"][0]["minReplica"] = 1
    with pytest.raises(jsonschema.ValidationError):
        jsonschema.validate(job, schema, jsonschema.Draft4Validator)


def test_kubernetes_accepts_the_rayjobs_pods():
    cluster = read_yaml("jobs/rayjob.yaml")["spec"]["rayClusterSpec"]
    for group in [cluster["headGroupSpec"], *cluster["workerGroupSpecs"]]:
        pod = {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "ray"}, **group["template"]}
        kubernetes_validate.validate(pod, "1.33", strict=True)
        pod["spec"]["containers"][0]["resource"] = {}
        with pytest.raises(kubernetes_validate.ValidationError):
            kubernetes_validate.validate(pod, "1.33", strict=True)


def test_the_rayjob_runs_a_valid_command_on_the_gpus_that_it_can_have():
    job = read_yaml("jobs/rayjob.yaml")["spec"]
    flags = vars(_parser().parse_args(shlex.split(job["entrypoint"])[1:]))
    del flags["command"], flags["dry_run"]
    config, assignments = ROOT / Path(flags.pop("config")).relative_to("/home/ray"), flags.pop("set")
    gpus = sum(
        group["maxReplicas"] * int(container["resources"]["limits"].get("nvidia.com/gpu", 0))
        for group in job["rayClusterSpec"]["workerGroupSpecs"]
        for container in group["template"]["spec"]["containers"]
    )
    assert train_settings(gather(flags, str(config), assignments)).workers == gpus


@pytest.mark.parametrize("path", sorted(ROOT.glob("jobs/sweeps/*")), ids=lambda path: path.stem)
def test_every_trial_of_a_shipped_sweep_resolves_to_settings_of_its_own(path):
    sweep = sweep_settings(str(path), {})
    assert len({sweep.settings_at(point).model_dump_json() for point in sweep.extremes()}) == sweep.trial_count >= 4


@pytest.mark.parametrize(
    ("name", "tasks", "transfer"), [("cifar100-4", 4, 1), ("cifar100-10", 10, 0), ("tiny-imagenet", 4, 2)]
)
def test_continual_jobs_follow_the_pfr_paper(name, tasks, transfer):
    settings = continual_settings(read_yaml(f"jobs/continual/{name}.yaml"))
    assert (settings.split_classes, len(settings.transfer), settings.init) == (tasks, transfer, "scratch")
    later = objective_options(settings, "pfr", remembers=True)
    assert (settings.schedule.lr, later["backbone_rate"], later["projector_rate"]) == (0.06, 0.4, 0.8)
    assert_sgd(settings.schedule, 1500, 256, 1e-4)


@pytest.mark.parametrize(
    ("name", "on_labels", "on_stream"), [("nyu", (60, 50), (60, 50)), ("voc", (160, 100), (300, 250))]
)
def test_pixel_jobs_drop_their_rate_at_the_papers_steps(name, on_labels, on_stream):
    settings = train_settings(read_yaml(f"jobs/pixels/{name}.yaml"))
    assert settings.model == "pixelnet"
    for schedule, (thousands, drop) in ((settings.supervised, on_labels), (settings.pretrain, on_stream)):
        assert (schedule.steps, schedule.batch) == (1000 * thousands, 5)
        rates = [schedule.rate(at / thousands, at / thousands) for at in (0, drop - 1, drop + 1, thousands)]
        assert rates == pytest.approx([1e-3, 1e-3, 1e-4, 1e-4])
