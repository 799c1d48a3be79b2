"""Train a model: `python train.py +exp=tiny`."""

from shardwright.launch.command import main

if __name__ == "__main__":
    main()
