"""All that knows of another library. Each is optional, and is imported only if the model uses it."""
