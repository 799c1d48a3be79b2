"""Train a model. This is what `python train.py` and `shardwright train` run."""

from shardwright.conf.schema import Config
from shardwright.launch import command


def main() -> None:
    command.main(on_dry_run=_print_memory)


def _print_memory(config: Config) -> None:
    from shardwright.plan.dry_run import print_memory  # takes seconds, so not before a config's errors

    print_memory(config)


if __name__ == "__main__":
    main()
