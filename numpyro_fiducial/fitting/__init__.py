"""From a user's function and arguments to a result."""
