# Your own corpus: data.path must be given.
path: ???
