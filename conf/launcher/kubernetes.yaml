# A cluster's own file starts from this one: see docs/kubernetes.md.
kind: kubernetes
