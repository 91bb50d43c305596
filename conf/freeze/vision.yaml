# Train the projector and the language model.
language: false
vision: true
projector: false
