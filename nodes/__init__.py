"""The node schemas, with a few lines of glue each. A module lists its node classes in `NODES`."""
