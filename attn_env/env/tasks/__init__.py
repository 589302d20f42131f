"""The data of the glimpse envs: a file for each simulated task, and the loading of any other."""
