"""The SM²-MRS paper's baselines. docs/guides/mixture.md says how each simplifies its source."""
