"""Train a model. This is what `python train.py` and `shardwright train` run."""

from shardwright.conf.schema import Config
from shardwright.launch import command


def main() -> None:
    command.main(on_dry_run=_print_memory)


def _print_memory(config: Config) -> None:
    # This import takes seconds, which must not delay a config's errors.
    from shardwright.plan.dry_run import print_memory

    print_memory(config)


if __name__ == "__main__":
    main()
