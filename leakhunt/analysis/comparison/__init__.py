"""Private. Judges one side against another."""
