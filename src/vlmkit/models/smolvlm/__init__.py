"""SmolVLM, whose model types are idefics3 and smolvlm."""
