"""What runs in each step, and which requests get a row. No tensors, threads or clock."""
