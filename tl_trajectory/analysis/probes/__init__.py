"""Reading a label from the updates."""
