"""What the model adds to a result: variables, predictions, tolerance limits and regions."""
