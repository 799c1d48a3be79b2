"""The text of a run's Slurm job. Only the lines of `launcher.setup` are code; all other values stay text."""

import os
import re
import shlex
import sys
from pathlib import Path

from shardwright.conf.launch_schema import LauncherConfig
from shardwright.conf.schema import Config, as_list
from shardwright.errors import UserError, is_transient
from shardwright.launch.machine import JobSizes, cpus_per_rank, job_sizes
from shardwright.launch.mounts import container_mounts
from shardwright.launch.snapshot import CODE

# A job has these files in its run folder.
SCRIPT = "job.sh"
FROZEN = "job.yaml"
LOG = "slurm.log"
REFUSAL = ".refused"
JOB_FOLDER_VARIABLE = "SHARDWRIGHT_JOB_FOLDER"  # job.py sets this to the folder of its config.

_GPUS_OF_A_WHOLE_NODE = 4  # A job with this many GPUs per node, or more, asks for all of the node's memory.

_SCRIPT = """\
#!/bin/bash
# Written by shardwright. It trains what {frozen}, beside it, describes, with the code that was submitted.
{directives}

{setup}run={run}
max_restarts={max_restarts}
newest_checkpoint() {{ ls "$run/checkpoints" 2>/dev/null | tail -n 1; }}
before=$(newest_checkpoint)
rm -f "$run/{refused}"

{choose_nodes}# A task for each rank. It runs in the background, or this shell could pass no signal on.
{srun} \\
  {command} &
step=$!
trap 'kill -USR1 $step' USR1 TERM
while kill -0 $step 2>/dev/null; do wait $step; done
wait $step
status=$?

# The run is finished, was stopped by its user, or has met a mistake that would happen again.
if ((status == 0)) || [[ -e $run/{refused} ]]; then exit $status; fi

# A cancelled job stays cancelled.
end_unless_running() {{
  until state=$(squeue --noheader --jobs="$SLURM_JOB_ID" --format=%T); do sleep 10; done
  if [[ $state != RUNNING ]]; then exit $status; fi
}}
end_unless_running

# A crash loop ends: count this job's starts in a row that saved no checkpoint.
if [[ $(newest_checkpoint) == "$before" ]]; then echo "$SLURM_JOB_ID" >>"$run/.setbacks"; else : >"$run/.setbacks"; fi
if (($(grep -cx "$SLURM_JOB_ID" "$run/.setbacks") > max_restarts)); then
  echo "Giving up: $((max_restarts + 1)) start(s) in a row saved no checkpoint." >&2
  exit $status
fi
echo "Requeueing job $SLURM_JOB_ID."
for _ in {{1..30}}; do # a busy controller does not always answer
  if scontrol requeue "$SLURM_JOB_ID"; then exit; fi
  sleep 10
  end_unless_running
done
echo "Slurm did not requeue the job. Submit the run again." >&2
exit $status
"""
_CHOOSE_NODES = """\
# Of the nodes that this start has got, the most that the batch size and the layout allow.
for count in {counts}; do if ((count <= SLURM_JOB_NUM_NODES)); then nodes=$count; fi; done
echo "Training on $nodes of this job's $SLURM_JOB_NUM_NODES nodes."

"""


def note_refusal(error: UserError) -> None:
    """Tell a job of ours not to start again. An exit status cannot: srun reports that of the ranks it has killed."""
    if not is_transient(error) and (folder := os.environ.get(JOB_FOLDER_VARIABLE)):
        Path(folder, REFUSAL).touch()


def sbatch_flags(config: Config, launcher: LauncherConfig, run: Path) -> list[str]:
    """Return the flags that say what the job asks Slurm for. The user's own flags come last, and so win."""
    gpus = launcher.gpus_per_node
    cpus = cpus_per_rank(launcher)
    if re.search(r"[\\\x00-\x1f]", f"{run}{Path.cwd()}{config.run.name}"):
        raise UserError("Slurm cannot take a name or folder with a backslash or a line break. Choose another run.dir.")
    sizes = job_sizes(config, launcher)
    counts = sizes.node_counts
    if sizes.is_range:
        # From tasks per node, Slurm would work out the tasks of the fewest nodes, and give no more nodes than that.
        size_options = {"nodes": f"{counts[0]}-{counts[-1]}", "mincpus": sizes.ranks_per_node * cpus}
    else:
        size_options = {"nodes": counts[0], "ntasks-per-node": sizes.ranks_per_node}
    options = {
        "job-name": config.run.name,
        "account": launcher.account,
        "partition": launcher.partition,
        "time": launcher.time,
        **size_options,
        "gres": f"gpu:{gpus}" if gpus else None,
        "cpus-per-task": cpus,
        "chdir": Path.cwd(),
        "output": str(run / LOG).replace("%", "%%"),
        "open-mode": "append",
        "signal": f"USR1@{config.run.stop_margin}",
        "export": "ALL",
    }
    flags = [f"--{name}={value}" for name, value in options.items() if value]
    return [*flags, *_memory_flags(launcher), "--requeue", *(launcher.sbatch_options or [])]


def _memory_flags(launcher: LauncherConfig) -> list[str]:
    """Ask for host memory, unless the user does.

    A site's default, often a few GB for each CPU, may not hold the copy of the state that a save makes.
    """
    names = {flag.partition("=")[0] for flag in launcher.sbatch_options or []}
    if not launcher.gpus_per_node or names & {"--mem", "--mem-per-cpu", "--mem-per-gpu"}:
        return []
    return ["--mem=0" if launcher.gpus_per_node >= _GPUS_OF_A_WHOLE_NODE else "--mem-per-gpu=64G"]


def batch_script(config: Config, launcher: LauncherConfig, run: Path) -> str:
    """Return the script that runs the ranks under srun, and requeues the job after a stop or a transient failure."""
    flags = sbatch_flags(config, launcher, run)
    sizes = job_sizes(config, launcher)
    setup = "\n".join(["set -e", *launcher.setup, "set +e", "", ""]) if launcher.setup else ""
    choose_nodes = _CHOOSE_NODES.format(counts=" ".join(map(str, sizes.node_counts))) if sizes.is_range else ""
    return _SCRIPT.format(
        frozen=FROZEN,
        refused=REFUSAL,
        directives="\n".join(_directive(flag) for flag in flags),
        setup=setup,
        run=shlex.quote(str(run)),
        max_restarts=launcher.max_restarts,
        choose_nodes=choose_nodes,
        srun=_srun_command(config, launcher, run, sizes),
        command=_task_command(launcher, sizes),
    )


def _srun_command(config: Config, launcher: LauncherConfig, run: Path, sizes: JobSizes) -> str:
    # srun does not inherit the number of CPUs in Slurm 22.05 to 23.02. It does inherit sbatch's --export, and with
    # NONE would hide from the ranks what the set-up lines have exported.
    words = ["srun", "--kill-on-bad-exit=1", f"--cpus-per-task={cpus_per_rank(launcher)}", "--export=ALL"]
    if launcher.container:
        words.append(f"--container-image={launcher.container}")
        words.append(f"--container-mounts={','.join(container_mounts(config, launcher, run))}")
        words.append(f"--container-workdir={Path.cwd()}")
    command = shlex.join([*words, *(launcher.srun_options or [])])
    if sizes.is_range:
        tasks = sizes.ranks_per_node
        command += f" --nodes=$nodes --ntasks=$((nodes * {tasks})) --ntasks-per-node={tasks}"
    return command


def _task_command(launcher: LauncherConfig, sizes: JobSizes) -> str:
    """Return the command of each task, which runs job.py from the run folder's copy of the code."""
    python = as_list(launcher.python) or ["python" if launcher.container else sys.executable]
    command = f'{shlex.join(python)} "$run/{CODE}" "$run/{FROZEN}"'
    if launcher.gpus_per_node:
        command += " --gpus"
    if sizes.is_range:
        command += " --any-size"
    return command


def _directive(flag: str) -> str:
    """Quote a flag as an #SBATCH line. sbatch splits it by quotes and backslashes, and expands nothing."""
    name, equals, value = flag.partition("=")
    if re.search(r"[^\w@%+=:,./-]", value):
        value = '"' + re.sub(r'(["\\])', r"\\\1", value) + '"'
    return f"#SBATCH {name}{equals}{value}"
