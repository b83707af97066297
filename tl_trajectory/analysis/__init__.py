"""Every quantity that is a function of stored results alone. No torch."""
