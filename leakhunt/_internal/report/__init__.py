"""Shows a result on a terminal, as a page or in other formats."""
