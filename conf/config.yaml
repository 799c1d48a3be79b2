defaults:
  - schema  # every key and its default, from schema.py
  - model: tiny
  - moe: null
  - parallel: data_only
  - data: stdlib
  - optim: cosine
  - logger: none
  - launcher: local
  - override hydra/job_logging: none
  - override hydra/hydra_logging: none
  - _self_

# Hydra writes nothing for a run: the run folder is ours, and all ranks share it.
hydra:
  output_subdir: null
  run:
    dir: .
  sweep:
    dir: .
  job:
    chdir: false
  help:
    template: |
      Train a language model. The same command resumes it, on any layout.

        shardwright train +exp=tiny
        shardwright train +exp=tiny data.path=books.jsonl parallel.tensor=2 parallel.pipeline=2
        shardwright train -m +exp=tiny optim.lr=1e-3,3e-3    (a sweep)
        shardwright train +exp=llama_8b data.path=/data/web launcher=slurm launcher.nodes=16
        shardwright train --config-dir my_conf +exp=mine     (my_conf/exp/mine.yaml)

      == Presets: +exp=NAME for an experiment, GROUP=NAME for the others ==

      $APP_CONFIG_GROUPS
      == Keys: set any with SECTION.KEY=VALUE; --help KEY explains one, and --help SECTION a section ==

      $CONFIG
      Hydra's own flags: --hydra-help
