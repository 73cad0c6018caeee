"""The model card, and what may be uploaded to the Hub."""
