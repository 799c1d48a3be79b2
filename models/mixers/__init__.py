"""The mixers, which carry information between tokens. Grouped-query attention (GQA) is in `models/attention.py`."""
