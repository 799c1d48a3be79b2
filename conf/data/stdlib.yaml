# The source of this interpreter's standard library: real text that needs no download.
path: null
