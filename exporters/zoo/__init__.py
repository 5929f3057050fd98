"""The networks from the papers. `catalog` and `iotnet_counts` do not import torch; `networks` builds the modules."""
