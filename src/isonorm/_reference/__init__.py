"""Each family in plain torch: the specification, and the route wherever kernels cannot run."""
