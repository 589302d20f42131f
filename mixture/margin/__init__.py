"""Linear classifiers on pattern shares: the max-margin one, and its ablations."""
