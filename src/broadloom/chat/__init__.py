"""Chat templates: rendering a conversation, finding the assistant's turns, and noticing what is left out.

Templates run in worker processes, which import this package. It needs only Jinja, so that they start quickly.
"""
