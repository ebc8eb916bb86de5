"""Models from the Hugging Face hub, built from the public layers."""
