"""List the layouts of a config that fit a cluster, best first. It needs no GPU and reads no data.

It takes the arguments of `train`, and keeps any parallel size, micro-batch size or activation checkpointing that
you set on the command line.

  shardwright plan +exp=llama_8b --gpus 64 --memory 80
  shardwright plan +exp=mixtral_8x7b parallel.expert=8 --gpus 128 --device a100
"""

import argparse

from shardwright.arguments import add_gpus, parse_flags, positive, share
from shardwright.conf.launch_schema import LauncherConfig
from shardwright.conf.schema import Config
from shardwright.devices import DEVICES
from shardwright.launch.command import run_with_config
from shardwright.plan.cluster import Cluster


def main() -> None:
    parser = argparse.ArgumentParser(
        usage="%(prog)s [+exp=NAME] [KEY=VALUE ...] --gpus N [options]",
        description=__doc__,
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    add = parser.add_argument
    count = positive(int)
    number = positive(float)
    add_gpus(parser)
    add("--gpus-per-node", type=count, metavar="N", help="GPUs in a node (default: the launcher's, 8)")
    add("--link", type=number, metavar="GB/S", help="bandwidth within a node, each way (default: the device's)")
    add("--network", type=number, metavar="GB/S", help="a GPU's bandwidth between nodes, each way; 400 Gbit/s is 50")
    add(
        "--efficiency",
        type=share(lambda x: 0 < x <= 1),
        default=Cluster.efficiency,
        metavar="SHARE",
        help="the share of peak FLOP/s that matmuls reach (default: %(default)s)",
    )
    add("--top", type=count, default=5, metavar="N", help="how many layouts to list (default: %(default)s)")
    args = parse_flags(parser)
    device = DEVICES[args.device]
    device = device._replace(link=args.link or device.link, network=args.network or device.network)
    memory = args.memory or device.memory

    def plan_for_cluster(config: Config, given: set[str]) -> None:
        from shardwright.plan.command import plan  # This takes seconds, so a config's errors come first.

        per_node = args.gpus_per_node or config.launcher.gpus_per_node or LauncherConfig.gpus_per_node
        cluster = Cluster(args.gpus, per_node, args.device, device, memory, args.reserve, args.efficiency)
        plan(config, given, cluster=cluster, top=args.top)

    run_with_config(plan_for_cluster, needs_data=False)


if __name__ == "__main__":
    main()
