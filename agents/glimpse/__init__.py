"""DTS-ERA on the glimpse envs: its state, wrapper, policy, training and stored form."""
