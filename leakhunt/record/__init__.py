"""Private. The types of a run and of its result, and the run folder."""
