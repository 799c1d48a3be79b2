"""From a command line to running ranks. run.py lists the steps."""
