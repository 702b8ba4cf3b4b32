"""What kind of model an equation is, and which of its statements are exact."""
