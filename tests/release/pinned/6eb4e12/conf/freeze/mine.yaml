vision: true
projector: true
