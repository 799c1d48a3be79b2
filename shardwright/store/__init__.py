"""Where runs and models are kept: on a disk, or in a bucket that has no rename, append or lock."""
