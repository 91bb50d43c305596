# Freeze the weights, and train low-rank adapters on every linear layer that `freeze` leaves.
method: lora
