"""Private. What a user asks for: a soak, a gate, a demo, a check of the set-up."""
