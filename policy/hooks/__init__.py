"""The host patches through which a policy acts while a graph runs."""
