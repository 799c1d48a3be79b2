"""Converting weights between formats. Every reader returns a `dict[str, LazyTensor]`, and every writer takes one."""
