"""Results, the comparison and ranking of them, and their tables, plots and pages."""
