"""An operator's policy, which the server applies to every prompt."""
