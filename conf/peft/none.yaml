# Train the weights themselves.
method: none
