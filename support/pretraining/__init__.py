"""From plain text to windows of tokens."""
