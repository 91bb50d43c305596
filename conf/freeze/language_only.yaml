# Train only the language model.
language: false
vision: true
projector: true
