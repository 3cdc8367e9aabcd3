"""What a user asks for: soak, run, attach, gate, compare, bisect and the rest."""
