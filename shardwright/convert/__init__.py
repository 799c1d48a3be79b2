"""Converting weights between formats. Every reader returns a `dict[str, Lazy]`, and every writer takes one."""
