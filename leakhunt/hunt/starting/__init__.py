"""Private. What a newcomer runs first: the demo, the doctor and `init`."""
