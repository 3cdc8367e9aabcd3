"""What leakhunt knows of each framework, in one file for each."""
