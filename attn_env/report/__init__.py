"""A run as one page, with its figures and tables."""
