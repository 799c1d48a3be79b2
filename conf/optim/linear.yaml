schedule: linear
