"""Only what pickles of format 2 name. `model` has the code of `isonorm.exact`."""
