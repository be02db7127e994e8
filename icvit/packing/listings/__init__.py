"""Which images a folder or a table names."""
