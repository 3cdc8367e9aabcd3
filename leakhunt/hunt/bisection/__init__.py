"""Private. Finds the release that brought or fixed a leak."""
