"""The Kubernetes manifest of a run: an indexed Job with a pod for each node, and the headless Service that names them.

Each pod runs pod.py. The manifest holds no credentials: it only names the Secret that has them.
"""

import hashlib
import re
import shlex
from dataclasses import asdict
from pathlib import Path
from typing import Any

import yaml

from shardwright.conf.launch_schema import LauncherConfig
from shardwright.conf.schema import Config, as_list
from shardwright.data.tasks.entries import TaskEntry
from shardwright.data.tasks.find import find_tasks, keep_in_run
from shardwright.files import default_cache, write_whole
from shardwright.launch.machine import cpus_per_rank, job_sizes
from shardwright.launch.mounts import local_inputs
from shardwright.launch.pod import CONFIG_VARIABLE, MEETING_PORT, RANKS_PORT, REFUSED
from shardwright.progress import say
from shardwright.training.run_folder import RunFolder
from shardwright.training.start import run_folder
from shardwright.training.stopping import BY_ORPHANING

FOLDER = Path("manifests")
_LONGEST_NAME = 40  # A pod's name adds a digest, its index and five letters, and may have 63 characters.
_LOST_PODS = 100  # The Job fails after losing this many pods, not counting those that Kubernetes has evicted.

Json = dict[str, Any]


class _Dumper(yaml.SafeDumper):
    """Writes text of several lines as a block, in which the run's config can be read."""

    def represent_scalar(self, tag: str, value: Any, style: str | None = None) -> yaml.ScalarNode:
        return super().represent_scalar(tag, value, "|" if "\n" in value else style)


def write_manifest(config: Config, launcher: LauncherConfig) -> None:
    """Write the manifest and say how to apply it. A dry run only prints it."""
    RunFolder(run_folder(config)).refuse_overwriting()
    name = job_name(config)
    notes = []
    if on_disk := local_inputs(config):
        notes.append(f"Note    These are not URLs, so every pod must have them: {', '.join(on_disk)}")
    if not (launcher.secret or launcher.service_account):
        notes.append(
            f"Note    No launcher.secret or launcher.service_account gives the pods access to {config.run.dir}"
        )
    text = yaml.dump_all([_service(name, launcher), _job(name, config, launcher)], Dumper=_Dumper, sort_keys=False)
    if launcher.dry_run:
        say("\n".join([text.rstrip(), *(f"# {line}" for note in notes for line in note.splitlines())]))
        return
    _fetch_tasks(config)
    path = FOLDER / f"{name}.yaml"
    FOLDER.mkdir(exist_ok=True)
    write_whole(path, text)
    say("\n".join([*notes, f"Wrote {path}. Start the run with: kubectl apply -f {shlex.quote(str(path))}"]))


def _fetch_tasks(config: Config) -> None:
    """Put the harness's tasks into the run folder, so that the pods need not fetch them."""
    entries = [entry for entry in as_list(config.eval.tasks) if TaskEntry.parse(entry).needs_fetching]
    run = run_folder(config)
    keep_in_run(find_tasks(entries, default_cache(), say, run).fetched, run)


def job_name(config: Config) -> str:
    """Make a DNS label of the run's name, with a digest that tells runs of one name apart."""
    words = re.findall(r"[a-z0-9]+", str(config.run.name).lower())
    label = "-".join(words if words and words[0][0].isalpha() else ["run", *words])[:_LONGEST_NAME].rstrip("-")
    return f"{label}-{hashlib.sha256(str(config.run.dir).encode()).hexdigest()[:6]}"


def _metadata(name: str, launcher: LauncherConfig) -> Json:
    return {"name": name} | ({"namespace": launcher.namespace} if launcher.namespace else {})


def _service(name: str, launcher: LauncherConfig) -> Json:
    """Describe the Service, through which pod I has the DNS name NAME-I.NAME."""
    spec = {
        "clusterIP": "None",
        "publishNotReadyAddresses": True,
        "selector": {"shardwright/run": name},
        "ports": [{"name": "meeting", "port": MEETING_PORT}, {"name": "ranks", "port": RANKS_PORT}],
    }
    return {"apiVersion": "v1", "kind": "Service", "metadata": _metadata(name, launcher), "spec": spec}


def _job(name: str, config: Config, launcher: LauncherConfig) -> Json:
    (nodes,), ranks = job_sizes(config, launcher)
    pod = {
        "subdomain": name,
        "restartPolicy": "Never",
        "terminationGracePeriodSeconds": config.run.stop_margin,
        "containers": [_container(name, config, launcher, nodes, ranks)],
        "volumes": [{"name": "shared-memory", "emptyDir": {"medium": "Memory"}}],  # NCCL needs more than the default.
    }
    if launcher.service_account:
        pod["serviceAccountName"] = launcher.service_account
    rules = [
        {"action": "Ignore", "onPodConditions": [{"type": "DisruptionTarget", "status": "True"}]},
        {"action": "Ignore", "onExitCodes": {"operator": "In", "values": [BY_ORPHANING.exit_status]}},
        {"action": "FailJob", "onExitCodes": {"operator": "In", "values": [REFUSED]}},
    ]
    spec = {
        "completionMode": "Indexed",
        "completions": nodes,
        "parallelism": nodes,
        "backoffLimit": _LOST_PODS,
        "podFailurePolicy": {"rules": rules},
        "template": {"metadata": {"labels": {"shardwright/run": name}}, "spec": pod},
    }
    return {"apiVersion": "batch/v1", "kind": "Job", "metadata": _metadata(name, launcher), "spec": spec}


def _container(name: str, config: Config, launcher: LauncherConfig, nodes: int, ranks: int) -> Json:
    command = [*(as_list(launcher.python) or ["python"]), "-m", "shardwright.launch.pod"]
    command += [f"--first-pod={name}-0.{name}", f"--pods={nodes}", f"--max-restarts={launcher.max_restarts}"]
    frozen = yaml.safe_dump(asdict(config), sort_keys=False, allow_unicode=True)
    resources: Json = {"requests": {"cpu": str(ranks * cpus_per_rank(launcher))}}
    if launcher.gpus_per_node:
        resources["limits"] = {"nvidia.com/gpu": str(launcher.gpus_per_node)}
    container: Json = {
        "name": "train",
        "image": launcher.container,
        "command": [_literal(word) for word in command],
        "env": [{"name": CONFIG_VARIABLE, "value": _literal(frozen)}],
        "resources": resources,
        "volumeMounts": [{"name": "shared-memory", "mountPath": "/dev/shm"}],
    }
    if launcher.secret:
        container["envFrom"] = [{"secretRef": {"name": launcher.secret}}]
    return container


def _literal(text: str) -> str:
    """Escape text for a command or a variable, in which Kubernetes would put a variable's value for `$(NAME)`."""
    return text.replace("$", "$$")
