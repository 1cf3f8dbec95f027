"""Speed that changes no result."""
