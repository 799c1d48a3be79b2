"""The planner, which chooses a layout for a cluster without a GPU. Tests hold its estimates to real ranks."""
