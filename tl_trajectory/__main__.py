"""``python -m tl_trajectory`` is ``tl-trajectory``."""

from .cli import main

main()
