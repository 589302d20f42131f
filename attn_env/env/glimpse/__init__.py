"""The glimpse envs: hard attention over whole recordings under a sensing budget, without torch."""
