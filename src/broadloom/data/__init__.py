"""Readers, the token cache and packed rows. No torch."""
