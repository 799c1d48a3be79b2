"""Check a config before you pay for its run. It takes the arguments of `shardwright train`, and trains on no data.

By default it compares the layout with one process: the loss and every parameter's gradient, over two steps on random
tokens, in fp32. It shrinks what does not fit this machine. With --cuda it compares the compiled CUDA step, in the run's
own precision, on this machine's GPUs or an emulated one. With --rehearse it runs that step at full size on a mock GPU,
which shows crashes, peak memory and a modelled speed, and no values. The exit status is 1 if it finds a fault.

  shardwright verify +exp=tiny parallel.tensor=2
  shardwright verify +exp=mixtral_8x7b parallel.context=2
  shardwright verify --cuda +exp=llama_1b
  shardwright verify --rehearse +exp=llama_70b parallel.data=16
  shardwright verify --rehearse +exp=llama_8b --gpus 64 --device a100
"""

import argparse
import math
from functools import partial

from shardwright.arguments import add_gpus, parse_flags
from shardwright.conf.launch_schema import LauncherConfig
from shardwright.conf.parse import number_range
from shardwright.conf.schema import Config
from shardwright.devices import DEFAULT_DEVICE, DEVICES
from shardwright.launch.command import run_with_config
from shardwright.plan.cluster import Cluster
from shardwright.verify.command import verify
from shardwright.verify.cuda import verify_cuda


def _gpus_of(config: Config, per_node: int) -> int:
    """Return the GPUs that a config's job has: by `parallel.data` if that is set, and otherwise by its launcher."""
    layout = config.parallel
    if layout.data:
        return layout.world_size
    on_nodes = number_range(config.launcher.nodes)[0] * per_node
    return on_nodes if config.launcher.kind != "local" else math.lcm(layout.world_size, on_nodes)


def main() -> None:
    parser = argparse.ArgumentParser(
        usage="verify [+exp=NAME] [KEY=VALUE ...] [--cuda [--device NAME] | --rehearse [options]]",
        description=__doc__,
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    kind = parser.add_mutually_exclusive_group()
    kind.add_argument("--cuda", action="store_true", help="check the CUDA step's values; a --device is emulated")
    kind.add_argument("--rehearse", action="store_true", help="run and price each pipeline stage's step on a mock GPU")
    add_gpus(parser, default="by parallel.data, or else the launcher's nodes")
    parser.set_defaults(device=None)
    args = parse_flags(parser)
    if args.device and not (args.rehearse or args.cuda):
        parser.error("--device has no effect without --rehearse or --cuda")
    given = [name for name in ("gpus", "memory", "reserve") if getattr(args, name) != parser.get_default(name)]
    if given and not args.rehearse:
        parser.error(f"--{given[0]} has no effect without --rehearse")

    def rehearse_on_cluster(config: Config, keys: set[str]) -> None:
        from shardwright.verify.rehearsal.command import rehearse  # This takes seconds, so errors come first.

        name = args.device or DEFAULT_DEVICE
        device = DEVICES[name]
        per_node = config.launcher.gpus_per_node or LauncherConfig.gpus_per_node
        gpus = args.gpus or _gpus_of(config, per_node)
        rehearse(config, keys, Cluster(gpus, per_node, name, device, args.memory or device.memory, args.reserve))

    if args.rehearse:
        run_with_config(rehearse_on_cluster, needs_data=False)
    elif args.cuda:
        run_with_config(partial(verify_cuda, device=args.device), needs_data=False)
    else:
        run_with_config(verify, needs_data=False)


if __name__ == "__main__":
    main()
