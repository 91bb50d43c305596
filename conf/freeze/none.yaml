# Train everything.
language: false
vision: false
projector: false
