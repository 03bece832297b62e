"""The audit's metrics and their confidence intervals."""
