# Train the tower and the projector.
language: true
vision: false
projector: false
