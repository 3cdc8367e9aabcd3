"""The things that a session can measure: a scenario, a command or an attached process."""
