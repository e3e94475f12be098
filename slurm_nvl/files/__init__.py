"""Reading and writing files the way people keep them."""
