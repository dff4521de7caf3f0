"""What `monitor` watches for each task: an accuracy, or a mean absolute error."""
