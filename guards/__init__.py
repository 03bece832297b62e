"""One package for each guard, with the interfaces in `base` and the list of guards in `registry`."""
