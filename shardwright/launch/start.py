"""Planning where a run starts, for tools that do not launch it. The steps themselves are listed in run.py."""

from shardwright.launch.run import plan_stage, plan_start

__all__ = ["plan_stage", "plan_start"]
