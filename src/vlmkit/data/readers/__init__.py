"""From the files on a user's disk to conversations, whatever the model."""
