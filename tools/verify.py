"""Check a config before you pay for its run. It takes the arguments of train.py, reads no data and writes nothing.

By default it compares the layout with one process: the loss and every parameter's gradient, over two steps on random
tokens. It shrinks what does not fit this machine. With --rehearse it runs the real CUDA step at full size on a mock
GPU, which shows crashes and peak memory, and no values. The exit status is 1 if it finds a fault.

  python tools/verify.py +exp=tiny parallel.tensor=2
  python tools/verify.py +exp=mixtral_8x7b parallel.context=2
  python tools/verify.py --rehearse +exp=llama_70b parallel.data=16
  python tools/verify.py --rehearse +exp=llama_8b --gpus 64 --device a100
"""

import argparse
import math

from shardwright.arguments import add_gpus, parse_flags
from shardwright.conf.launch_schema import LauncherConfig
from shardwright.conf.parse import number_range
from shardwright.conf.schema import Config
from shardwright.devices import DEVICES
from shardwright.launch.command import run_with_config
from shardwright.plan.cluster import Cluster
from shardwright.verify.command import verify


def main() -> None:
    parser = argparse.ArgumentParser(
        usage="verify [+exp=NAME] [KEY=VALUE ...] [--rehearse [options]]",
        description=__doc__,
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    parser.add_argument("--rehearse", action="store_true", help="run each pipeline stage's step on a mock GPU")
    add_gpus(parser, default="by parallel.data, or else the launcher's nodes")
    args = parse_flags(parser)
    given = [
        name for name in ("gpus", "device", "memory", "reserve") if getattr(args, name) != parser.get_default(name)
    ]
    if given and not args.rehearse:
        parser.error(f"--{given[0]} has no effect without --rehearse")

    def rehearse_on_cluster(config: Config, keys: set[str]) -> None:
        from shardwright.verify.rehearsal.command import rehearse  # takes seconds, so not before a config's errors

        layout, device = config.parallel, DEVICES[args.device]
        per_node = config.launcher.gpus_per_node or LauncherConfig.gpus_per_node
        asked = number_range(config.launcher.nodes)[0] * per_node
        filled = asked if config.launcher.kind == "slurm" else math.lcm(layout.world_size, asked)
        gpus = args.gpus or (layout.world_size if layout.data else filled)
        rehearse(config, keys, Cluster(gpus, per_node, args.device, device, args.memory or device.memory, args.reserve))

    run_with_config(rehearse_on_cluster if args.rehearse else verify, needs_data=False)


if __name__ == "__main__":
    main()
