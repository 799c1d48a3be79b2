"""Do steps of a run again from the nearest checkpoint, and name the first step and tensors that differ.

A run with train.deterministic=true is compared bit for bit, and any other to rounding. The run folder is only read.
It uses this machine's devices, or the ranks of torchrun or srun. The exit status is 1 if a step differs.

  shardwright replay runs/tiny --steps 1001-1020
  shardwright replay runs/tiny --steps 1001-1020 parallel.pipeline=1 parallel.data=2
"""

import argparse
from typing import Any

import yaml

from shardwright.arguments import add_plugins, path_or_url
from shardwright.conf.parse import number_range
from shardwright.cores import spin_briefly
from shardwright.errors import UserError, reported
from shardwright.launch.environment import adopt_launcher, started_ranks
from shardwright.launch.local import run_ranks
from shardwright.launch.machine import count_gpus
from shardwright.verify.replay_plan import SETTABLE, plan_replay


def _parse_steps(text: str) -> range:
    steps = number_range(text)
    if not steps:
        raise argparse.ArgumentTypeError(f"give a step, or a range such as 100-110, and not {text!r}")
    return steps


def _parse_setting(text: str) -> tuple[str, Any]:
    key, _, value = text.partition("=")
    try:
        if key in SETTABLE and value:
            return key, yaml.safe_load(value)
    except yaml.YAMLError:
        raise argparse.ArgumentTypeError(f"the value of {text!r} cannot be read") from None
    raise argparse.ArgumentTypeError(f"{text!r} does not set the layout, a way of computing, or where the data lies")


def main() -> None:
    spin_briefly()
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("run", type=path_or_url, metavar="RUN", help="a run folder")
    parser.add_argument("--steps", type=_parse_steps, required=True, metavar="A-B")
    parser.add_argument("settings", type=_parse_setting, nargs="*", metavar="KEY=VALUE", help="such as parallel.data=2")
    add_plugins(parser)
    args = parser.parse_intermixed_args()
    adopt_launcher()
    with reported():
        sections = plan_replay(args.run, args.steps, dict(args.settings), args.plugins)
        from shardwright.parallel.world import join  # This takes seconds, so a mistake is reported first.
        from shardwright.verify.replay import replay

        layout = sections[0].start.config.parallel
        if started_ranks():
            with join(layout) as world:
                difference = replay(world, sections)
            if not world.is_leader:  # Only one rank reports the difference.
                return
        else:
            difference = run_ranks(layout, replay, sections, on_gpus=count_gpus() > 0)[0]
        if difference:
            raise UserError(difference)


if __name__ == "__main__":
    main()
