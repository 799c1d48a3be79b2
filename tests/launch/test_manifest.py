"""The Kubernetes manifest, against Kubernetes' published schema. tests/cluster/test_pods.py runs its command."""

import json
import re
from pathlib import Path

import pytest
import yaml

from shardwright.launch import command
from shardwright.store.url_path import path_of

JOB = "launcher=kubernetes", "launcher.container=registry.example/ours:1", "run.dir=memory://bucket/My Run"


def expanded(text, variables):
    """Do as Kubernetes' schema says of a command or a variable's value."""
    return re.sub(r"\$(\$|\((\w+)\))", lambda match: variables.get(match[2], match[0]) if match[2] else "$", text)


def manifest(call, *arguments):
    result = call(command.main, *arguments, "launcher.dry_run=true")
    assert (result.code, result.err) == (0, "")
    return list(yaml.safe_load_all(result.out))


def test_it_is_a_valid_indexed_job_with_its_service_and_holds_no_secret(call, monkeypatch):
    from kubernetes_validate import utils, validate

    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "hush")
    monkeypatch.setenv("SHARDWRIGHT_URLS", "")
    data = json.dumps("https://me:hush@127.0.0.1/corpus")
    more = "launcher.nodes=16", "launcher.secret=keys", "launcher.service_account=lab", "launcher.namespace=team"
    result = call(command.main, "+exp=llama_8b", *JOB, *more, f"data.path={data}", "run.stop_margin=900")
    (path,) = Path("manifests").iterdir()
    assert f"kubectl apply -f {path}" in result.out
    assert "hush" not in path.read_text() + result.out
    service, job = yaml.safe_load_all(path.read_text())
    versions = utils.all_versions()
    for version in ("1.31", versions[-1]):
        for resource in (service, job):
            validate(resource, version, strict=True)
    with pytest.raises(utils.ValidationError):
        validate(job | {"spec": job["spec"] | {"completionmode": "Indexed"}}, versions[-1], strict=True)

    name, template = job["metadata"]["name"], job["spec"]["template"]
    (container,) = template["spec"]["containers"]
    assert re.fullmatch(r"my-run-[0-9a-f]{6}", name)
    assert service["metadata"] == job["metadata"] and template["spec"]["subdomain"] == name
    assert service["spec"]["selector"] == template["metadata"]["labels"]
    assert f"--first-pod={name}-0.{name}" in container["command"]
    assert (job["spec"]["completions"], job["spec"]["parallelism"]) == (16, 16)
    assert template["spec"]["terminationGracePeriodSeconds"] == 900
    assert container["resources"]["limits"] == {"nvidia.com/gpu": "8"}
    assert yaml.safe_load(container["env"][0]["value"])["parallel"]["data"] == 64


def test_a_users_text_stays_text_and_a_sweep_writes_a_manifest_for_each_trial(call):
    path = "/data/$(AWS_SECRET_ACCESS_KEY) $$ #\n---"
    _, job = manifest(call, "+exp=tiny", *JOB, "launcher.gpus_per_node=0", f"data.path='{path}'")
    value = job["spec"]["template"]["spec"]["containers"][0]["env"][0]["value"]
    assert yaml.safe_load(expanded(value, {"AWS_SECRET_ACCESS_KEY": "hush"}))["data"]["path"] == path

    result = call(command.main, "-m", "+exp=tiny", *JOB, "optim.lr=1e-3,1e-2")
    assert (result.code, len(list(Path("manifests").iterdir()))) == (0, 2)


def test_a_folder_with_a_users_own_files_is_refused_before_any_pod_starts(call):
    (path_of("memory://bucket/mine") / "config.yaml").touch()
    assert "is not a run folder" in call(command.main, "+exp=tiny", *JOB, "run.dir=memory://bucket/mine").err


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("run.dir=runs/a", "needs a URL"),
        ("launcher.container=null", "needs launcher.container"),
        ("launcher.nodes=1-2", "a fixed number of pods"),
        ("launcher.partition=big", "launcher.partition has no effect with launcher=kubernetes"),
        ("launcher.secret=My_Keys", "a name such as my-name"),
        ("launcher.kind=slurm", "a folder that all nodes share"),
    ],
)
def test_what_cannot_work_is_refused(call, setting, message):
    assert message in call(command.main, "+exp=tiny", *JOB, setting).err
    assert list(Path().iterdir()) == []
