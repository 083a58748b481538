"""The few ways to run a described operation: on the packed data, in padded blocks, or as a loop."""
