"""Scores of policies on held-out episodes, beside non-learning controls and upper bounds."""
