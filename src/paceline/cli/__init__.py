"""The paceline command. Only the commands that need torch import it."""
