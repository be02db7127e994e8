"""From a table of cells to profiles of wells, and a ranking of treatments."""
