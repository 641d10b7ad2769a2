"""The one exception that Broadloom raises for a problem the user can fix."""


class BroadloomError(Exception):
    """A mistake in a config, a file or a request. Its message names the cause, the place and the remedy."""
