"""Where weights come from and go to: fresh values, Hugging Face folders and checkpoints."""
