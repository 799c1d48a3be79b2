"""Train a model: `python train.py +exp=tiny`."""

from shardwright.tools.train import main

if __name__ == "__main__":
    main()
