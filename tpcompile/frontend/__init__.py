"""What users call before and inside a model: plans, marks, and the model's boundary."""
