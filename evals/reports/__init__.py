"""A run's results as pages, plots and files."""
