"""From files and datasets to prompts: sources give rows, rows give items, and items are worded."""
