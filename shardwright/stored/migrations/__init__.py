"""All code that exists only to read an older stored format. The rest of the source knows only the present one.

`data/` reads stored files too, so `corpora` and `databases` rank with it in the order of imports.
"""
