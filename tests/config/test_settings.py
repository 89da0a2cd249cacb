"""No setting is dropped without a word."""

from pathlib import Path

import pytest
import yaml

import sst_ray
from sst_ray.cli import _parser, main
from sst_ray.config.resolve import SETTINGS_OF, as_yaml, assign, gather, read_settings
from sst_ray.config.run import refuse_dropped
from sst_ray.config.sweep import sweep_settings
from sst_ray.planning.continual import objective_options

JOBS = Path(__file__).parents[2] / "jobs"
LEAST = {"train": {"labeled": "a", "unlabeled": "b"}, "continual": {"task": "a"}}


def resolved(command, given):
    settings = SETTINGS_OF[command](given)
    refuse_dropped([settings])
    return settings


def written(tmp_path, text):
    (tmp_path / "job.yaml").write_text(text)
    return str(tmp_path / "job.yaml")


@pytest.mark.parametrize(
    ("command", "changes", "key"),
    [
        ("train", "init=scratch auto.student=none", "auto.student"),
        ("train", "task=segment auto.teacher=dinov2-base", "auto.teacher"),
        ("train", "task=normals auto.teacher_size=112", "auto.teacher_size"),
        ("train", "preset=paper auto.student=teacher", "auto.student"),
        ("train", "model=resnet18 auto.student=resnet50", "auto.student"),
        ("train", "task=segment framing=centre", "framing"),
        ("train", "task=segment crop=0.9", "crop"),
        ("train", "task=normals supervised.smoothing=0.1", "supervised.smoothing"),
        ("train", "preset=fixmatch pseudo_labels=hard", "pseudo_labels"),
        ("train", "preset=fixmatch rounds.0.finetune.lr=0.5", "finetune"),
        ("train", "preset=fixmatch pretrain.epochs=2", "pretrain.epochs"),
        ("train", "model=resnet50 baseline_model=resnet18 rounds.0.model=resnet34", "model"),
        ("train", "pretrain.lr=0.5 rounds.0.pretrain.lr=0.2", "pretrain.lr"),
        ("continual", "method=ft strength=3", "strength"),
        ("continual", "probe_shots=5", "probe_shots"),
        ("continual", "intransigence=true", "intransigence"),
        ("continual", "schedule.smoothing=0.1", "schedule.smoothing"),
    ],
)
def test_a_setting_without_effect_is_refused(tmp_path, command, changes, key):
    with pytest.raises(sst_ray.InputError, match=f"`{key}` has no effect"):
        getattr(sst_ray, command)(**LEAST[command], out=tmp_path / "run", set=changes.split())
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    "path",
    sorted(path for kind in ("paper", "pixels", "continual", "cost") for path in JOBS.glob(f"{kind}/*")),
    ids=lambda path: f"{path.parent.name}/{path.stem}",
)
def test_a_job_and_the_config_that_it_writes_are_accepted_and_agree(path):
    command = "continual" if path.parent.name == "continual" else "train"
    settings = resolved(command, read_settings(path))
    again = resolved(command, yaml.safe_load(as_yaml(settings)))
    assert again.but(estimate=settings.estimate).model_dump() == settings.model_dump()


@pytest.mark.parametrize("name", ["cifar100-4", "tiny-imagenet"])
def test_the_pfr_jobs_strength_holds_for_pfr_alone(name):
    def strength(method, **flags):
        settings = resolved("continual", gather({"method": method, **flags}, JOBS / f"continual/{name}.yaml", []))
        return objective_options(settings, settings.method, remembers=True).get("strength")

    assert [strength(method) for method in (None, "pfr", "fd", "ewc", "cassle", "ft")] == [3, 3, 0.5, 100, 1, None]
    assert strength("fd", strength=7) == 7
    with pytest.raises(sst_ray.InputError, match=r"`strength\.prf` is unknown"):
        strength("pfr", strength={"prf": 3})


def test_a_flag_may_be_repeated_only_with_the_same_value():
    assert _parser().parse_args(["train", "--seed", "1", "--seed=1"]).seed == 1
    for words in ("train --config a --config b", "demo --out runs/demo --out b", "pack a --out b --size 256 --size 64"):
        with pytest.raises(sst_ray.InputError, match="takes one value"):
            _parser().parse_args(words.split())


def test_assignments_may_add_to_each_other_but_not_undo():
    assignments = ["rounds=[{model: a}]", "rounds.0.images=5", "read={labels: b}", "read.bands=[1,2,3]", "seed=1"]
    assert assign({"seed": 0}, [*assignments, "seed=1"])["rounds"] == [{"model": "a", "images": 5}]
    for later in ("rounds.0.model=b", "rounds=[]", "read.labels=c", "read=null", "read={bands: [3,2,1]}"):
        with pytest.raises(sst_ray.InputError, match="is undone by a later --set"):
            assign({}, [*assignments, later])


def doubling(entry):
    return "a0: &a0 {x: 1}\n" + "".join(f"a{n + 1}: &a{n + 1} {entry.replace('#', f'*a{n}')}\n" for n in range(60))


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("seed: 1\nout: a\nseed: 2", "`seed` is given twice, on lines 1 and 3"),
        ("rounds:\n  - {model: a, 'model': b}", "`model` is given twice"),
        (doubling("[#, #]"), "aliases.*expand"),
        (doubling("{<<: [#, #]}"), "aliases.*expand"),
        (f"a: &a {'x' * 10_000}\nb: [{'*a, ' * 200}]", "aliases.*expand"),
        ("rounds: &all [*all]", "an alias holds itself"),
        ("[" * 5000, "nested too deeply"),
    ],
    ids=["key", "inner key", "lists", "merges", "text", "cycle", "depth"],
)
def test_yaml_that_drops_a_key_or_multiplies_is_refused(tmp_path, text, cause):
    with pytest.raises(sst_ray.InputError, match=rf"job\.yaml.*{cause}"):
        read_settings(written(tmp_path, text))
    with pytest.raises(sst_ray.InputError, match=cause):
        assign({}, [f"read={text}"])


def test_a_merge_key_may_be_overridden(tmp_path):
    assert read_settings(written(tmp_path, "a: &a {x: 1, y: 2}\nb: {<<: *a, x: 3}"))["b"] == {"x": 3, "y": 2}


@pytest.mark.parametrize(
    ("rest", "flags", "cause"),
    [
        ("space: {method: [ft, cj], strength: [1, 3]}", {}, "`strength` has no effect"),
        ("space: {schedule.lr: [1, 3]}", {"set": ["schedule.lr=2"]}, "every trial takes it from `space`"),
        ("space: {m: {cases: {a: {method: ft}, b: {method: fd}}}}", {"method": "ewc"}, "every trial takes it"),
        ("space: {strength: [1, 3]}\nsamples: 4", {}, "`samples` has no effect"),
        ("space: {strength: [1, 3]}\nseeds: [1, 2]", {"seed": 7}, "`seed` has no effect"),
        ("space: {strength: [1, 3]}\nprice: 2", {}, "`price` is given twice"),
    ],
)
def test_a_sweep_refuses_what_no_trial_would_use(tmp_path, rest, flags, cause):
    file = written(tmp_path, f"command: continual\nsettings: {{task: a, price: 1}}\n{rest}")
    with pytest.raises(sst_ray.InputError, match=cause):
        sst_ray.sweep(file, out=tmp_path / "run", **flags)


def test_a_sweep_takes_a_setting_that_some_trials_use_and_leaves_it_out_of_the_others_config(tmp_path):
    text = "command: continual\nout: run\nsettings: {task: a}\nspace: {method: [ft, pfr], strength: [1, 3]}"
    sweep = sweep_settings(written(tmp_path, text), {})
    trials = [sweep.settings_at(point) for point in sweep.extremes()]
    refuse_dropped(trials)
    assert [resolved("continual", yaml.safe_load(as_yaml(trial))).strength for trial in trials] == [None, None, 1, 3]


@pytest.mark.parametrize("command", ["predict a b --out c", "eval a b", "pack a --out b", "smoke --out a"])
def test_commands_that_use_a_cluster_take_a_backend_and_no_setting_of_a_run(command, capsys):
    for assignment, message in (("backend=nccl", "'auto' or 'gloo'"), ("seed=1", "Unknown setting `seed`")):
        assert main([*command.split(), "--set", assignment]) == 2
        assert message in capsys.readouterr().err
