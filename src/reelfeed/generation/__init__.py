"""Images and videos from prompts."""
