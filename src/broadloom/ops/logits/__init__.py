"""All that reads the logits: the head's losses, and sampling."""
