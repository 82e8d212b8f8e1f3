"""From a user's file to records."""
