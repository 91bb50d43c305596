# Train only what joins the tower to the language model.
language: true
vision: true
projector: false
